"""The keys `annotate`, `keep` and `language_model` of `task=clean`: parses them, and finds the models' files."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from prep.cleaning.functions import Entry, UserFunction, is_reference, parse_function
from prep.core.errors import InputUnavailable, PrepError, SettingsError, missing_extra, not_found
from prep.core.secrets import redact
from prep.core.settings import location_or_hub, text
from prep.core.untrusted import printable, some
from prep.stores.files import Input, RemoteFile
from prep.stores.hub import HubModel, parse_hub_url
from prep.stores.mirror import find_model, mirror
from prep.stores.store import open_store

if TYPE_CHECKING:
    import pyarrow as pa

    from prep.core.arrays import Array

LANGUAGE = "language"
_CONFIG = "config.json"
_FASTTEXT = "*.bin", "*.ftz"
_TRANSFORMERS = "*.json", "*.safetensors", "pytorch_model*.bin", "*.txt", "*.model"


class Classifier(Protocol):
    labels: Sequence[str]
    is_regression: bool

    def predict(self, texts: "pa.LargeStringArray", label: int | None) -> "tuple[Array, Array]":
        """Return for each text the number of the best label, or else of this one, and its score."""


@dataclass(frozen=True)
class ScoringModel:
    """A classifier that any process can load: one on another machine downloads a remote file again."""

    name: str
    inputs: Sequence[Input]
    load: Callable[[], Classifier]
    is_fasttext: bool


def columns_of(name: str) -> tuple[str, str]:
    return name, f"{name}_score"


def model_name(value: Any) -> str:
    name = text(value)
    return name if name.startswith("hf://") else location_or_hub(name)


def parse_annotate(value: Any) -> dict[str, Entry] | None:
    if not isinstance(value, Mapping):
        raise SettingsError("expected a name for the column, as in annotate.quality=my/model.bin")
    entries = {str(name): _entry(each) for name, each in value.items() if each is not None}
    for name in entries:
        if not re.fullmatch(r"[^\W\d]\w*", name):
            raise SettingsError(f"the name {printable(name)} must consist of letters, digits and _")
        if columns_of(name)[1] in entries:
            raise SettingsError(f"the score of {name} would have the name of {columns_of(name)[1]}")
    return dict(sorted(entries.items())) or None


def _entry(value: Any) -> Entry:
    given = dict(value) if isinstance(value, Mapping) else {"model": value}
    if "function" not in given and is_reference(text(given.get("model", "?"))):
        given["function"] = given.pop("model")
    if "function" in given:
        return parse_function(given)
    if given.get("model") is None or given.keys() - {"model", "label"}:
        raise SettingsError(
            "expected a model, {model: ..., label: ...}, or {function: package.module:function} with its arguments"
        )
    if ".py:" in text(given["model"]):
        return parse_function(given["model"])  # which explains how a function is named
    model = model_name(given["model"])
    return model if given.get("label") is None else {"model": model, "label": text(given["label"])}


@dataclass(frozen=True)
class Annotation:
    name: str
    source: ScoringModel | UserFunction
    label: str | None
    inputs: Sequence[Input]

    @property
    def cost(self) -> int:
        """Rank the kinds by their usual speed: fastText, a function, transformers."""
        return 1 if isinstance(self.source, UserFunction) else 0 if self.source.is_fasttext else 2


def find_annotation(
    name: str, entry: Entry, pins: Mapping[str, str], device: Callable[[], str] = lambda: "cpu"
) -> Annotation:
    if is_reference(entry) if isinstance(entry, str) else "function" in entry:
        function = UserFunction.of(entry, "annotation")
        return Annotation(name, function, None, function.inputs())
    given = {"model": entry} if isinstance(entry, str) else entry
    model = find_classifier(f"annotate.{name}", given["model"], pins, device)
    return Annotation(name, model, given.get("label"), model.inputs)


def find_classifier(
    key: str, name: str, pins: Mapping[str, str], device: Callable[[], str] = lambda: "cpu"
) -> ScoringModel:
    """Resolve a fastText file, a transformers folder or a hub model. Weights are fetched when it is loaded."""
    try:
        return _find_fasttext(name, pins) or _find_transformers(name, pins, device)
    except PrepError as error:
        error.args = (f"{key}: {error}",)
        raise


def _find_fasttext(name: str, pins: Mapping[str, str]) -> ScoringModel | None:
    if name.startswith("hf://"):
        repository, revision, path = parse_hub_url(name)
        if repository.kind != "model" or not path:
            raise SettingsError("expected a model as org/name, or its file as hf://org/name/model.bin")
        pins = {repository.url: repository.commit(revision, pins)} if revision else pins
        hub = HubModel.latest(repository.name, pins, path)
        return _fasttext(name, hub.input, lambda: hub.file(path))
    if "://" not in name and not os.path.isabs(name):
        hub = HubModel.latest(name, pins, _CONFIG, *_FASTTEXT)
        if _CONFIG in hub.paths():
            return None
        files = [each for each in hub.paths() if any(map(Path(each).match, _FASTTEXT))]
        files = ["model.bin"] if "model.bin" in files else files  # GlotLID keeps its older versions beside it
        if len(files) != 1:
            raise InputUnavailable(
                f"{name} has no {_CONFIG}, and {len(files)} fastText files{': ' * bool(files)}{some(files)}. "
                f"Name one as hf://{name}/FILE."
            )
        return _fasttext(name, hub.input, lambda: hub.file(files[0]))
    store = open_store(name)
    if isinstance(file := store.stat(), RemoteFile):
        return _fasttext(name, replace(file.input, role="model"), lambda: mirror({"model": file}) / "model")
    if file:
        return _fasttext(name, replace(file.input, role="model"), lambda: Path(file.input.path))
    if store.path and not store.path.is_dir():
        raise not_found(store.path)
    return None


def _fasttext(name: str, entry: Input, path: Callable[[], Path]) -> ScoringModel:
    def load() -> Classifier:
        from prep.cleaning.annotation.fasttext import FastText
        from prep.cleaning.annotation.fasttext_file import read_fasttext

        return FastText(read_fasttext(path(), redact(name)))

    return ScoringModel(redact(name), [entry], load, is_fasttext=True)


def _find_transformers(name: str, pins: Mapping[str, str], device: Callable[[], str]) -> ScoringModel:
    files = find_model(name, _CONFIG, _TRANSFORMERS, pins)

    def load() -> Classifier:
        try:
            from prep.cleaning.annotation.transformers_classifier import TransformersClassifier
        except ImportError as error:
            raise missing_extra(redact(name), str(error.name), "torch") from None
        return TransformersClassifier(files, device())

    return ScoringModel(redact(name), files.inputs, load, is_fasttext=False)
