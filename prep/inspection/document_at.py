"""`inspect at=OFFSET`: the document at a token offset of train, traced back to its source file and row."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from prep.core.errors import InputError, PrepError, SettingsError
from prep.core.secrets import redact
from prep.core.untrusted import printable, some
from prep.engine.lineage import owner_of
from prep.engine.manifest import SUFFIX, Manifest
from prep.inspection.artifact import existing_path, file_states, folder_of
from prep.inspection.describe import display_path
from prep.inspection.format import reading_manifest
from prep.stores.files import Input
from prep.stores.paths import AnyPath, location_of, path_at
from prep.text.batch import DocumentId
from prep.text.corpus import Corpus
from prep.text.recorded import RecordedDataset, State, possible_paths, recorded_dataset
from prep.text.source import dataset_entries
from prep.tokenizers.encoder import Encoder
from prep.tokenizers.lookup import find_tokenizer
from prep.tokenizers.tokenizer import Tokenizer
from prep.tokens.artifact import NAME, TokenArtifact
from prep.tokens.mixing.origin import find_origin
from prep.tokens.mixing.spec import MixSpec
from prep.tokens.source_row import RowSearch, SourceRow
from prep.tokens.stats import left_out_val, mix_stats
from prep.tokens.train_documents import Location, TrainDocuments

_SHOWN_CHARACTERS = 2000


@dataclass(frozen=True)
class Waypoint:
    """Where the document was on its way: in the train of an input of a mix, or in a text file that a task wrote."""

    task: str
    path: str
    document: int | None = None
    start: int | None = None
    row: int | None = None


@dataclass
class DocumentReport:
    """The manual describes these fields, which are the keys of `json=true`."""

    path: str
    at: int
    shard: str
    shard_offset: int
    kind: str = "document"
    token: int | None = None
    document: int | None = None
    start: int | None = None
    tokens: int | None = None
    file: str | None = None
    row: int | None = None
    source_state: str | None = None
    verified: bool = False
    via: list[Waypoint] = field(default_factory=list)
    text: str | None = None
    text_from: Literal["source", "tokens"] | None = None
    before: str | None = None
    after: str | None = None
    notes: list[str] = field(default_factory=list)

    def source(self) -> str:
        if self.file is None:
            return "unknown"
        return f"{display_path(self.file)}, row {'unknown' if self.row is None else self.row}"

    def lines(self) -> Iterator[str]:
        yield f"offset    {self.at:,} of train, which is token {self.shard_offset:,} of {display_path(self.shard)}"
        if self.document is not None:
            yield f"document  {self.document:,}, with {self.tokens:,} tokens from offset {self.start:,}"
        for step in self.via:
            place = (
                f"document {step.document:,} at offset {step.start:,}"
                if step.row is None
                else f"row {step.row}"
            )
            yield f"via       {display_path(step.path)} (task={printable(step.task)}), {place}"
        yield f"source    {self.source()}{' (rows count from 0)' * (self.row is not None)}"
        if self.before is not None and self.after is not None:
            yield f"\naround the offset, marked ▶\n  {printable(self.before)}▶{printable(self.after)}"
        if self.text is not None:
            yield "\ntext" if self.text_from == "source" else "\ntext, decoded from the tokens"
            lines = self.text[:_SHOWN_CHARACTERS].replace("\r\n", "\n").split("\n")
            yield from (f"  {printable(line)}" for line in lines)
            if (rest := len(self.text) - _SHOWN_CHARACTERS) > 0:
                yield f"  and {rest:,} more characters; json=true gives all"
        yield from ("\n" + printable(note.replace("\n", " ")) for note in self.notes)


LONGEST_DOCUMENT = 1 << 22
"""Of a document with more tokens, only the text around the offset is given."""
_CONTEXT_TOKENS = 48
_MISMATCHES: dict[State, str] = {
    "gone": "{} is gone",
    "changed": "{} has changed since it was tokenized",
    "touched": "{} has changed since it was tokenized",
    "unchanged": "the source and the token files do not agree; check the artifact with task=verify",
}


def document_at(location: str | None, offset: int, tokenizer: str | None, workers: int) -> DocumentReport:
    """Describe the document at an offset. What cannot be known is None, and a note says why.

    `tokenizer` replaces the recorded name, for a tokenizer that has been moved.
    """
    path = existing_path(location)
    is_data_file = path.is_file() and not path.name.endswith(SUFFIX)
    manifest = _find_manifest(path, is_data_file)
    with reading_manifest(manifest):
        train = TrainDocuments(_with_sizes_checked(manifest, "train"))
        if is_data_file:
            _check_holds_all(path, train)
        if offset > (last := train.files.tokens - 1):
            raise SettingsError(f"at={offset:,} is past the end of train, whose last offset is {last:,}.")
        shard, shard_offset = train.files.locate(offset)
        report = DocumentReport(str(folder_of(manifest)), offset, str(shard), shard_offset)
        _Trace(train, report, tokenizer, workers).run()
    return report


def _cause(error: Exception) -> str:
    return str(error).rstrip(".")


@dataclass
class _Trace:
    train: TrainDocuments
    report: DocumentReport
    tokenizer_name: str | None
    workers: int
    visited: set[Path] = field(default_factory=set)

    def run(self) -> None:
        train, report = self.train, self.report
        # In a packed format, the train part of a single document has an EOT before it and is one token longer.
        offset = min(report.at, train.tokens - 1)
        unmarked = train.artifact.stats["stray_eots"] and train.count > 1
        document = None if unmarked else train.at(offset)
        try:
            document = self._follow(offset, document)
        except (PrepError, OSError) as error:
            unknown = "file and row are" if report.file is None else "row is"
            report.notes.append(f"The source {unknown} unknown: {_cause(error)}.")
        if document:
            report.document, report.start = document.number, document.start
            report.tokens = document.end - document.start
        else:
            report.notes.append("The texts hold the delimiter, so the document's bounds are unknown too.")
        if train.artifact.stats["lone_document"]:
            report.notes.append(
                "The source is one document, which is cut by tokens, so train may hold only a part of it."
            )
        self._decode(document)

    def _follow(self, offset: int, document: Location | None) -> Location:
        """Trace the document through all mixes to its row. Return its location, which may have been unknown."""
        train, inner = self.train, document
        while "inputs" in train.artifact.stats:
            manifest = train.artifact.manifest
            if inner is None:
                raise InputError("the mix's documents cannot be told apart")
            self._visit(manifest)
            inputs = [_open_input(each, manifest) for each in manifest.inputs if each.role == "artifact"]
            origin = find_origin(MixSpec.from_keys(inputs, manifest.settings), train, inner)
            train = TrainDocuments(inputs[origin.input])
            inner = train.at(offset := origin.start)
            made = train.artifact.manifest
            self.report.via.append(
                Waypoint(made.task, str(folder_of(made)), document=inner.number, start=inner.start)
            )
        found = self._find_row(train, offset, inner)
        return document or found

    def _find_row(self, train: TrainDocuments, offset: int, document: Location | None) -> Location:
        """Set the file and row of a document that `tokenize` wrote, and return its location."""
        search, dataset = RowSearch(train.artifact, offset), recorded_dataset(train.artifact.manifest)
        files = search.files(len(dataset.files))
        if len(files) == 1:
            self.report.file = redact(dataset.files[files[0]].path)
            self.report.source_state = dataset.state(files[0])
        try:
            row, document = self._read_row(search, dataset, train, document)
        except (PrepError, OSError) as error:
            if len(files) > 1 or not document or self.report.source_state == "unchanged":
                raise
            if (computed := search.without_reading(document.number, len(dataset.files))) is None:
                raise
            row = computed
            self.report.notes.append(f"{_cause(error)}. The row is the one that was read then.")
        self._record_row(dataset, row)
        return document

    def _read_row(
        self, search: RowSearch, dataset: RecordedDataset, train: TrainDocuments, document: Location | None
    ) -> tuple[DocumentId, Location]:
        """Find the row in the source, check it against the tokens, and set the text."""
        report, files = self.report, search.files(len(dataset.files))
        stop = next((index for index in files if dataset.is_gone(index)), files.stop)
        corpus, found = Corpus(dataset.files, dataset.options), None
        if stop > files.start and document and not search.has_copies:
            row = search.by_number(corpus, stop, document.number, self.workers)
            found = (row, document) if row else None
        elif stop > files.start:
            if self._tokenizer is None:
                cause = "the source has copies" if document else "the texts hold the delimiter"
                raise InputError(f"{cause}, so the rows would have to be encoded again")
            found = search.by_encoding(corpus, stop, Encoder(self._tokenizer), self.workers)
        last = found[0].id.file if found else min(stop, files.stop - 1)
        state, name = dataset.worst_state(range(files.start, last + 1))
        matches = self._encodes_to(found[0], train, found[1]) if found else False
        if not found or matches is False or (matches is None and state == "changed"):
            raise InputError(_MISMATCHES[state].format(name))
        if state == "changed":
            report.notes.append(
                f"{name} has changed since it was tokenized, but this row holds the text now."
            )
        elif state == "touched" and not matches:
            report.notes.append(f"{name} has a new time, and the row could not be compared with the tokens.")
        row, document = found
        report.source_state, report.verified = state, bool(matches)
        if row.text is not None and document.end - document.start <= LONGEST_DOCUMENT:
            report.text, report.text_from = row.text, "source"
        return row.id, document

    def _record_row(self, dataset: RecordedDataset, row: DocumentId) -> None:
        """Set the file and row. If a task wrote that file, go on to the row that the task read."""
        report, file = self.report, dataset.files[row.file]
        report.file, report.row = redact(file.path), row.row
        if file.streamed and len(file.streamed.urls) > 1:
            report.notes.append(
                f"The row is counted through {len(file.streamed.urls):,} files, from this one on."
            )
        owner = None if file.is_remote else owner_of(file.path)
        if owner is None or owner[1] not in dataset_entries(manifest := owner[0]):
            return
        if not file.path.endswith(".parquet"):  # only parquet files record where their rows came from
            return
        from prep.text.writer import read_origin

        try:
            self._visit(manifest)
            if not report.verified and dataset.state(row.file) in ("gone", "changed"):
                raise InputError("the file is no longer the one that was read")
            if (origin := read_origin(file.path, row.row)) is None:
                return
            earlier = recorded_dataset(manifest)
            state = earlier.state(origin.file)
        except (PrepError, OSError, pa.ArrowException) as error:
            report.notes.append(
                f"task={manifest.task} wrote this file, and its own source is unknown: {_cause(error)}."
            )
            return
        report.via.append(Waypoint(manifest.task, file.path, row=row.row))
        report.source_state = state
        if state in ("gone", "changed"):
            name = redact(earlier.files[origin.file].path)
            change = "is gone" if state == "gone" else "has changed"
            report.notes.append(f"{name} {change}. The row is the one that task={manifest.task} read.")
        self._record_row(earlier, origin)

    def _visit(self, manifest: Manifest) -> None:
        if manifest.path in self.visited:
            raise InputError(f"{folder_of(manifest)} is among its own inputs")
        self.visited.add(manifest.path)

    def _encodes_to(self, row: SourceRow, train: TrainDocuments, document: Location) -> bool | None:
        """Tell whether a row gives the document's tokens. Return None if that cannot be checked."""
        if row.text is None or len(row.text) > 4 * LONGEST_DOCUMENT or self._tokenizer is None:
            return None
        tokenizer = self._tokenizer
        bos = [] if tokenizer.bos is None else [tokenizer.bos]
        ids = [*bos, *tokenizer.encode([row.text])[0].tolist(), tokenizer.eos]
        length = document.end - document.start
        if length > len(ids) or (length < len(ids) and not train.artifact.stats["lone_document"]):
            return False
        return np.array_equal(ids[:length], train.read(document.start, document.end))

    def _decode(self, document: Location | None) -> None:
        """Add the text around the offset, and the whole text if the source did not give it."""
        train, report = self.train, self.report
        report.token = int(train.files.read(report.at, report.at + 1)[0])
        if (tokenizer := self._tokenizer) is None:
            return
        start = document.start if document else 0
        end = document.end if document and document.end < train.tokens else train.files.tokens
        before = train.files.read(max(start, report.at - _CONTEXT_TOKENS), report.at)
        after = train.files.read(report.at, min(end, report.at + _CONTEXT_TOKENS))
        report.before, report.after = tokenizer.decode(before.tolist()), tokenizer.decode(after.tolist())
        if document and end - start > LONGEST_DOCUMENT:
            report.notes.append("The document is too long to give whole.")
        elif document and report.text is None:
            ids = train.read(document.start, document.end).tolist()
            ids = ids[ids[0] == tokenizer.bos : len(ids) - (ids[-1] == tokenizer.eos)]
            report.text, report.text_from = tokenizer.decode(ids), "tokens"

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer | None:
        record, manifest = self.train.artifact.vocabulary, self.train.artifact.manifest
        names = [self.tokenizer_name] if self.tokenizer_name else possible_paths(record.name, manifest)
        problems = []
        for name in names:
            try:
                files = find_tokenizer(
                    name, str(record.eot), "false" if record.bos is None else str(record.bos)
                )
                if files.input.version == record.version:
                    return files.load()
                problems.append(f"{name} is not the tokenizer that made these tokens.")
            except PrepError as error:
                problems.append(str(error))
        self.report.notes.append(
            f"Nothing is decoded or compared with the tokens: {problems[0]} Give the tokenizer as tokenizer.name."
        )
        return None


def _find_manifest(path: AnyPath, is_data_file: bool) -> Manifest:
    """Read the manifest of a token artifact, given its folder, its manifest or one of its files."""
    if is_data_file:
        manifest = owner[0] if (owner := owner_of(location_of(path))) else None
    else:
        found = path / f"{NAME}{SUFFIX}" if path.is_dir() else path
        manifest = Manifest.read(location_of(found)) if found.exists() else None
    if manifest is None or "tokenizer" not in manifest.stats:
        raise InputError(
            f"{printable(str(path))} is not a finished artifact of task=tokenize or task=mix, which at= needs."
        )
    return manifest


def _check_holds_all(path: AnyPath, train: TrainDocuments) -> None:
    """Refuse one shard of several: whether the offset counts in it or in all of train would be a guess."""
    if not train.files.locate(0)[0] == train.files.locate(train.files.tokens - 1)[0] == path:
        first, folder = train.files.start_of(path), folder_of(train.artifact.manifest)
        hint = "" if first is None else f" This shard starts at offset {first:,}."
        raise SettingsError(f"at= counts through all of train, so give input={printable(str(folder))}.{hint}")


def _open_input(entry: Input, mix: Manifest) -> TokenArtifact:
    """Open an input of a mix, if it still has the files that the mix read."""
    replaced = False
    for path in possible_paths(entry.path, mix):
        with contextlib.suppress(OSError):
            if (manifest := Manifest.read(path)).as_input().version == entry.version:
                needs_val = mix.settings["dedup"] or left_out_val(mix_stats(mix))
                return _with_sizes_checked(manifest, "train", *["val"] * needs_val)
            replaced = True
    raise InputError(
        f"the mix's input {path_at(entry.path).parent} {'has changed' if replaced else 'is gone'}"
    )


def _with_sizes_checked(manifest: Manifest, *splits: str) -> TokenArtifact:
    """Check the sizes of some splits' files. Checking their hashes would read everything."""
    shards = [e for e in manifest.files if e.info and "tokens" in e.info and e.info["split"] in splits]
    states = zip(shards, file_states(replace(manifest, files=shards)), strict=True)
    if bad := [each.path for each, state in states if state not in ("intact", "touched")]:
        raise InputError(
            f"Files in {printable(str(folder_of(manifest)))} are damaged or missing: {some(bad)}."
        )
    return TokenArtifact(manifest)
