"""`task=tokenize`: encodes a text dataset as token files, cut into train and val."""

import contextlib
import functools
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from prep.core.errors import InputUnavailable
from prep.core.memory import loading
from prep.core.quantities import count_of, parse_count, show_count, show_size
from prep.core.settings import Role, flag, group, key, keys_of, one_of, or_all, positive, text
from prep.engine.claim import pinned_commits
from prep.engine.job import Job
from prep.engine.manifest import Manifest
from prep.engine.phases import Outcome, Phase, Plan
from prep.engine.stage import Stage
from prep.migrations.datasets import CORRECTIONS
from prep.migrations.tokens import VAL_IN_TRAIN, with_special_tokens
from prep.tasks.task import Task
from prep.text.dataset import Dataset, DatasetFiles, is_hub_dataset, naming_keys, on_error_key
from prep.text.hub_datasets import NoSuchSplit
from prep.text.report import refuse_skipped_rows
from prep.text.source import SourceFile
from prep.tokenizers.lookup import TokenizerSettings
from prep.tokens import report
from prep.tokens.layout import TokenFiles
from prep.tokens.stats import TokenizerRecord
from prep.tokens.warnings import check_train, tokenize_warnings

if TYPE_CHECKING:
    from prep.text.corpus import Corpus
    from prep.tokens.encoding.rows import TokenizeSpec
    from prep.tokens.tokenize import SourceRecord

_KEYS = dict(keys_of(Dataset))


@dataclass(frozen=True)
class ValDataset(Dataset):
    path: tuple[str, ...] = key(
        (),
        _KEYS["path"].parse,
        "A fixed held-out set. All of it becomes val, and its texts stay out of train.",
    )
    split: str | None = key(None, text, "The split of a hub dataset. By default its validation split.")
    column: str | None = key(None, text, "The column with the text. By default as in `dataset`.")
    document: Any = key(
        None, _KEYS["document"].parse, "One document of plain text. By default as in `dataset`."
    )
    markup: Any = key(
        None, _KEYS["markup"].parse, "Read HTML files as plain text. By default as in `dataset`."
    )

    def find_beside(self, train: Dataset, job: Job, pins: Mapping[str, str]) -> DatasetFiles:
        """Find the files. A `split` alone names one of train's hub dataset."""
        own = replace(self, document=self.document or "file")
        if own.split and not own.path:
            own = replace(
                own, path=train.path, name=own.name or train.name, revision=own.revision or train.revision
            )
        pins = pins if own.revision == train.revision else {}
        with naming_keys("val_dataset"):
            if own.split or not any(map(is_hub_dataset, own.path)):
                return own.resolve(job, pins)
            try:
                return replace(own, split="validation").resolve(job, pins)
            except NoSuchSplit as error:
                named = [each for each in error.splits if re.fullmatch("val|valid|dev", each)]
                if len(choices := named or list(error.splits)) != 1:
                    raise
                return replace(own, split=choices[0]).resolve(job, pins)


@dataclass(frozen=True)
class TokenizeSettings(TokenFiles):
    dataset: Dataset = group(Dataset)
    val_dataset: ValDataset = group(ValDataset)
    tokenizer: TokenizerSettings = group(TokenizerSettings)
    tokens: int | None = key(
        None, or_all(positive), "Train tokens to write. By default `all`.", Role.SELECTION
    )
    val_tokens: int = key(5_000_000, parse_count, "Val tokens to write.")
    val_every: int = key(100, positive, "One row in this many goes to val, until it is full.")
    allow_short: bool = key(False, flag, "Accept a source that ends before `tokens`.", Role.FREE)
    on_error: str = on_error_key()
    engine: str = key("auto", one_of("auto", "reference"), "`reference` turns the fast path off.", Role.FREE)

    @property
    def fixed_val(self) -> bool:
        return self.val_dataset != ValDataset()

    def as_in(self, made: Manifest) -> "TokenizeSettings":
        with contextlib.suppress(InputUnavailable):
            return replace(self, tokenizer=self.tokenizer.decided(self.tokenizer.find()))
        own, then = self.tokenizer, made.settings["tokenizer"]
        return replace(self, tokenizer=replace(own, eos=own.eos or then["eos"], bos=own.bos or then["bos"]))

    def without_effect(self) -> Iterator[str]:
        yield from super().without_effect()
        for name in ("val_tokens", "val_every") if self.fixed_val else ():
            if getattr(self, name) != getattr(TokenizeSettings, name):
                yield f"{name} has no effect: all of val_dataset becomes val."
        if not self.fixed_val and self.val_tokens == 0 and self.val_every != TokenizeSettings.val_every:
            yield "val_every has no effect: val_tokens=0 holds nothing out."
        if self.allow_short and self.tokens is None:
            yield "allow_short has no effect: without a number of tokens, the source cannot be short."


def plan(settings: TokenizeSettings, job: Job) -> Plan:
    layout = settings.file_layout()
    settings.warn_of_unused_keys()
    source, val = _sources(settings, job)
    files = source.files
    inputs = source.inputs + [replace(each, role="val") for each in (val.inputs if val else ())]
    tokenizer = settings.tokenizer.find()
    settings = replace(settings, tokenizer=settings.tokenizer.decided(tokenizer))
    settings.check_width(tokenizer.size)
    # A low estimate, so that a source far below the budget fails as too short, not for lack of disk space.
    size = 2 * min(settings.tokens, sum(file.size for file in files) // 8) if settings.tokens else None
    target = settings.target([*inputs, tokenizer.input], size, tracks_inputs=True)

    @functools.cache
    @loading()
    def spec() -> "TokenizeSpec":
        from prep.text.corpus import Corpus
        from prep.tokenizers.encoder import Encoder
        from prep.tokens.cut import Budget
        from prep.tokens.encoding.rows import TokenizeSpec

        loaded = tokenizer.load()
        budget = Budget(settings.tokens, 0 if val else settings.val_tokens, settings.val_every)
        text_bytes = min(sum(file.size for file in files), 4 * (budget.to_read() or sys.maxsize))
        return TokenizeSpec(
            Corpus(files, settings.dataset.options()),
            Encoder(loaded, job.workers, fast=settings.engine == "auto", expected_bytes=text_bytes),
            TokenizerRecord(
                tokenizer.input.path,
                tokenizer.loadable,
                tokenizer.input.version or "",
                loaded.size,
                loaded.eos,
                loaded.bos,
                loaded.decode([loaded.eos]),
                **tokenizer.specials._asdict(),
            ),
            budget,
            layout,
            skip_bad=settings.on_error == "skip",
            allow_short=settings.allow_short,
            val_corpus=_val_corpus(settings, val) if val else None,
        )

    key = f"engine={settings.engine}"

    def encode(stages: Sequence[Stage]) -> Phase:
        with loading():
            from prep.tokens.tokenize import encoding_phase

        return encoding_phase(stages[0], spec(), key, _record_of(source), _record_of(val) if val else None)

    def index(stages: Sequence[Stage]) -> Phase:
        from prep.tokens.companions import companion_phase

        return companion_phase(stages[0], layout, spec().vocabulary)

    def finish(stages: Sequence[Stage]) -> list[Outcome]:
        from prep.tokens.output import finished_tokens

        stats, decode = stages[0].unit_results[key], spec().encoder.tokenizer.decode
        return [finished_tokens(stages[0], stats, layout, spec().vocabulary, decode)]

    def describe() -> Iterator[str]:
        from prep.text.corpus import Corpus
        from prep.tokens.counting import describe_estimate

        yield from _describe(settings, files, val)
        corpus = Corpus(files, settings.dataset.options())
        yield from describe_estimate(corpus, tokenizer, job.workers, settings.tokens)

    return Plan(
        [target],
        finish,
        describe=describe,
        libraries=("tiktoken", "tokenizers", "gigatoken", "numba", "pyarrow", *source.libraries),
        phases=[encode, index] if layout.spec.companions else [encode],
    )


def _sources(settings: TokenizeSettings, job: Job) -> tuple[DatasetFiles, DatasetFiles | None]:
    train, own, pins = settings.dataset, settings.val_dataset, pinned_commits(job.out)
    if not settings.fixed_val:
        return train.resolve(job, pins), None
    source, val = train.resolve(job, pins, any_split=True), own.find_beside(train, job, pins)
    # A split among train's files does no harm if it is read alike as val, since its texts are then left out.
    is_alike = not (own.where or own.column or own.document) and own.markup is None
    harmless = {file.path for file in val.files} if is_alike else set()
    train.refuse_held_out([file for file in source.files if file.path not in harmless])
    return source, val


def _record_of(source: DatasetFiles) -> "SourceRecord":
    return lambda choice: source.stats(choice)["source"]


def _val_corpus(settings: TokenizeSettings, source: DatasetFiles) -> "Corpus":
    from prep.text.batch import Batch
    from prep.text.corpus import Corpus

    own, train = settings.val_dataset, settings.dataset
    markup = train.markup if own.markup is None else own.markup
    options = replace(own, document=own.document or train.document, markup=markup).options()
    if train.column and not own.column:
        probe = Corpus(source.files, replace(options, column=train.column, where=None))
        with naming_keys("val_dataset"), contextlib.closing(probe.read(1, demand=0)) as batches:
            first = next(batches, None)
        if isinstance(first, Batch) and first.texts.null_count < len(first.texts):
            options = replace(options, column=train.column)
    return Corpus(source.files, options)


def _describe(
    settings: TokenizeSettings, files: Sequence[SourceFile], fixed: DatasetFiles | None
) -> Iterator[str]:
    tokens, for_val = settings.tokens, 0 if fixed else settings.val_tokens * settings.val_every
    train = f"{show_count(tokens)} tokens ({show_size(2 * tokens)} at 16 bits)" if tokens else "all"
    val = f"{show_count(settings.val_tokens)} tokens, from one row in {settings.val_every}"
    yield f"cut    train: {train}; val: {'all of ' + count_of(len(fixed.files), 'file') if fixed else val}"
    source = f"{count_of(len(files), 'file')}, {show_size(sum(file.size for file in files))}"
    if tokens is None:
        yield f"stop   at the end of the source ({source})"
    else:
        bound = "tokens" if tokens >= for_val else "val_tokens × val_every"
        yield f"stop   after about {show_count(max(tokens, for_val))} tokens, set by {bound}, of {source}"


def accept(settings: TokenizeSettings, manifest: Manifest) -> None:
    check_train(settings.tokens, manifest.stats["train"]["tokens"], settings.allow_short)
    settings.check_width(manifest.stats["tokenizer"]["size"])
    refuse_skipped_rows(settings, manifest)
    if val := manifest.stats.get("val_dataset"):
        refuse_skipped_rows(settings, replace(manifest, stats=val))


def label(settings: TokenizeSettings) -> str:
    budget = show_count(settings.tokens) if settings.tokens else "all"
    return f"{settings.dataset.label()}-{settings.tokenizer.name.rpartition('/')[2]}-{budget}"


TASK = Task(
    name="tokenize",
    about="Turn text into the token files that a trainer reads.",
    example="dataset.path=my/corpus tokens=10M val_tokens=100k out=data/corpus",
    settings=TokenizeSettings,
    label=label,
    plan=plan,
    figures=report.figures,
    headlines=report.headlines,
    sections=report.sections,
    accept=accept,
    warnings=lambda manifest: tokenize_warnings(with_special_tokens(manifest)),
    corrections=(*CORRECTIONS, VAL_IN_TRAIN),
)
