"""The keys of `task=clean` that make Steps, the files that they name, and the order in which the Steps run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from prep.cleaning.annotation.models import (
    LANGUAGE,
    Annotation,
    ScoringModel,
    columns_of,
    find_annotation,
    find_classifier,
    model_name,
    parse_annotate,
)
from prep.cleaning.filters import FILTERS, filter_name, fraction
from prep.cleaning.functions import Entry, UserFunction, parse_function
from prep.core.errors import InputUnavailable, SettingsError, not_found
from prep.core.progress import Progress
from prep.core.secrets import redact
from prep.core.settings import flag, key, list_of, location, one_of, text
from prep.stores.files import Input, RemoteFile
from prep.stores.store import open_store
from prep.text.dataset import parse_condition
from prep.text.source import SourceFile

if TYPE_CHECKING:
    from prep.cleaning.steps import Step

PRIVATE_KINDS = "email", "ip", "phone", "secret"

_GLOTLID = "cis-lmu/glotlid"


def _filters(value: Any) -> tuple[str, ...]:
    return () if value == "none" else tuple(dict.fromkeys(list_of(filter_name)(value)))


def _languages(value: Any) -> tuple[str, ...]:
    names = list_of(text)("no" if value is False else value)  # YAML reads Norwegian's code as false
    return tuple(sorted({"no" if name == "false" else name for name in names}))


def _kinds(value: Any) -> tuple[str, ...]:
    wanted = list_of(one_of(*PRIVATE_KINDS))(value)
    return tuple(kind for kind in PRIVATE_KINDS if kind in wanted)


@dataclass(frozen=True)
class StepSettings:
    block_urls: tuple[str, ...] = key(
        (),
        list_of(location),
        "Files with a domain on each line. Rows with a `url` at or below one are removed.",
    )
    edit: Entry | None = key(
        None,
        parse_function,
        "A package.module:function that returns the new texts, or `function` and its arguments.",
    )
    language: tuple[str, ...] = key(
        (),
        _languages,
        "Languages to keep, such as `en,de`, or `all`. Adds the columns language and language_score.",
    )
    language_model: str = key(
        _GLOTLID,
        model_name,
        "The fastText model for `language`: a file, URL or hub id.",
    )
    language_threshold: float = key(0.0, fraction, "The lowest probability at which a language counts.")
    filters: tuple[str, ...] = key(
        (), _filters, f"Filters to apply, in order: {', '.join(FILTERS)} or package.module:function."
    )
    assume_english: bool = key(
        False, flag, "Apply the built-in filters' English rules to text in any language."
    )
    redact: tuple[str, ...] = key((), _kinds, f"What to replace in the text: {', '.join(PRIVATE_KINDS)}.")
    annotate: dict[str, Entry] | None = key(
        None,
        parse_annotate,
        "New columns. Set annotate.NAME to a fastText file, a transformers classifier or a package.module:function, "
        "or to `{model, label}`.",
    )
    keep: str | None = key(
        None, parse_condition, "Keeps the rows that meet a condition, after the annotations."
    )

    @property
    def has_steps(self) -> bool:
        return any(
            (self.block_urls, self.edit, self.language, self.filters, self.redact, self.annotate, self.keep)
        )

    def without_effect(self) -> Iterator[str]:
        for name in "language_model", "language_threshold":
            if not self.language and getattr(self, name) != getattr(StepSettings, name):
                yield f"{name} has no effect without language."
        for name, defaults in FILTERS.items():
            if name not in self.filters and getattr(self, name) != defaults():
                yield f"The keys {name}.* have no effect without filters={name}."


@dataclass(frozen=True)
class FoundSteps:
    """The Steps' files, found and not yet read. Each process that plans the job finds them by the same names."""

    settings: StepSettings
    blocklists: Sequence[SourceFile]
    language_model: ScoringModel | None
    annotations: Sequence[Annotation]
    inputs: Sequence[Input]

    def load(self, contamination: "Step | None", chats: bool) -> list["Step"]:
        """Return the Steps in their order. Models and lists are read when the first batch needs them."""
        steps = []
        with Progress(
            "Loading", len(self.settings.filters), "filters"
        ) as progress:  # a first run compiles them
            for step in self._in_order(contamination):
                if step.edits and chats:
                    raise SettingsError(
                        f"{'The filter ' * (step.reason in FILTERS)}{step.reason} edits the text, which it cannot do "
                        "to chats. Leave it out, or set dataset.column to a column of plain text."
                    )
                progress.advance(step.reason in self.settings.filters)
                steps.append(step)
        return steps

    def _in_order(self, contamination: "Step | None") -> Iterator["Step"]:
        from prep.cleaning.annotation.annotate import annotation_steps
        from prep.cleaning.blocklist import blocking_step
        from prep.cleaning.filter_steps import edit_step, filter_step, function_step
        from prep.cleaning.language_steps import language_step, rules_step
        from prep.cleaning.redaction import redaction_step

        settings = self.settings
        if self.blocklists:
            yield blocking_step(self.blocklists)
        if settings.edit:
            yield edit_step(UserFunction.of(settings.edit, "edit"))
        if self.language_model:  # before the filters, whose rules depend on it
            yield language_step(self.language_model, settings.language, settings.language_threshold)
        first_built_in = next((name for name in settings.filters if name in FILTERS), None)
        for name in settings.filters:
            if name == first_built_in and not settings.assume_english:
                yield rules_step(has_labels=bool(self.language_model))
            yield filter_step(name, getattr(settings, name)) if name in FILTERS else function_step(name)
        if contamination:
            yield contamination
        if settings.redact:  # after every other edit, which might uncover an address
            yield redaction_step(settings.redact)
        yield from annotation_steps(self.annotations, settings.keep)


def find_steps(settings: StepSettings, pins: Mapping[str, str], device: Callable[[], str]) -> FoundSteps:
    """Find the files that the keys name. `device` says where a transformers model is to run."""
    entries = settings.annotate or {}
    for name in entries.keys() & columns_of(LANGUAGE) if settings.language else ():
        raise SettingsError(f"annotate.{name}: the key language makes that column. Choose another name.")
    blocklists = [_blocklist(path) for path in dict.fromkeys(settings.block_urls)]
    model = _language_model(settings.language_model, pins, device) if settings.language else None
    annotations = [find_annotation(name, entry, pins, device) for name, entry in entries.items()]
    functions = [UserFunction(name) for name in settings.filters if name not in FILTERS]
    functions += [UserFunction.of(settings.edit, "edit")] if settings.edit else []
    inputs = [
        *(entry for function in functions for entry in function.inputs()),
        *(replace(file.input, role="blocklist") for file in blocklists),
        *(entry for each in (model, *annotations) if each for entry in each.inputs),
    ]
    return FoundSteps(settings, blocklists, model, annotations, list(dict.fromkeys(inputs)))


def _language_model(name: str, pins: Mapping[str, str], device: Callable[[], str]) -> ScoringModel:
    try:
        return find_classifier("language_model", name, pins, device)
    except InputUnavailable as error:
        if name == _GLOTLID:  # which the user never typed
            error.args = (
                f"`language` needs a fastText model, and the default, {name}, cannot be downloaded here.\n"
                f"Run `hf download {name} model.bin` on another machine, and pass language_model=FILE.\n"
                f"The cause: {str(error).partition('as a hub id: ')[2] or error}",
            )
        raise


def _blocklist(path: str) -> SourceFile:
    if file := (store := open_store(path)).stat():
        return SourceFile(file.input, file if isinstance(file, RemoteFile) else None)
    if store.path and not store.path.exists():
        raise not_found(store.path)
    raise InputUnavailable(f"block_urls: {redact(path)} is no file. Name each file of domains.")
