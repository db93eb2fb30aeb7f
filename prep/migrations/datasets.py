"""Detects the artifacts for which an earlier release misread its dataset."""

import itertools
import os
import re
from collections.abc import Sequence
from glob import has_magic

from prep.core.settings import is_hub_id
from prep.engine.lineage import Correction, all_files, may_be
from prep.engine.manifest import Manifest
from prep.stores.files import Input, is_http
from prep.text.batch import ReadOptions
from prep.text.exclusion import Exclusion, expand_path, is_data, splits_in, unnamed_held_out
from prep.text.files import find_files, find_url
from prep.text.formats import FORMATS, format_of, is_code
from prep.text.source import SourceFile, find_repeats

_OPENED = 100
"""Of a source's text files, only the largest are looked into."""
_HUB_DATASET = re.compile(r"hf://datasets/[^/]+/[^/]+/?")


def _file_read_twice(manifest: Manifest) -> Sequence[str] | None:
    read = [file for file in _recorded(manifest) if file.size]
    # Two names of one file have the same size and time, so the manifest alone clears most artifacts.
    stamps = [(file.size, file.input.mtime_ns, file.input.version) for file in read]
    if len(set(stamps)) == len(stamps):
        return may_be(_hub_paths_overlap(manifest))
    files = [_as_it_is(file, manifest) or file for file in read]
    left_out = manifest.stats.get("source", {}).get("linked", {}).get("count", 0)
    if len(find_repeats(files)) > left_out:
        return _if_reached(manifest)
    gone = [
        stamp
        for file, stamp in zip(files, stamps, strict=True)
        if os.path.isabs(file.path) and not os.path.exists(file.path)
    ]
    return may_be(len(gone) - len(set(gone)) > left_out or _hub_paths_overlap(manifest))


def _hub_paths_overlap(manifest: Manifest) -> bool:
    """Tell whether two paths may lead to one file of a repository, whose files a manifest does not list."""
    paths = (f"hf://datasets/{path}" if is_hub_id(path) else path for path in _paths(manifest))
    urls = (re.sub(r"@[^/]*", "", url) for path in paths if "hf://" in path for url in expand_path(path)[1])
    starts = sorted(re.split(r"[*?\[]", url.rstrip("/") + "/")[0] for url in urls)
    return any(later.startswith(start) for start, later in itertools.pairwise(starts))


def _held_out_read(manifest: Manifest) -> Sequence[str] | None:
    keys = manifest.settings["dataset"]
    if unnamed_held_out(_recorded(manifest), _paths(manifest), keys["document"] != "file"):
        return _if_reached(manifest)
    # `datasets` drops the files beside a `test` file, which then is the only split.
    chosen = " ".join(hub["split"] for hub in manifest.stats.get("source", {}).get("hubs", ()))
    return may_be(not keys["split"] and splits_in(chosen) - {"train"})


def _files_unaccounted_for(manifest: Manifest) -> Sequence[str] | None:
    """List the source's folders again, since a manifest names neither what was left out nor a hub's files."""
    keys, recorded = manifest.settings["dataset"], _recorded(manifest)
    # A file that was named, and the output of `clean`, leave nothing open.
    settled = {file.path for file in recorded}
    settled |= {file.path.rpartition("/kept/")[0] for file in recorded if file.input.version}
    exclusion, files = Exclusion(keys.get("exclude", ())), list[SourceFile]()
    for path in (each for typed in _paths(manifest) for each in expand_path(typed)[1]):
        if path in settled or is_hub_id(path) or is_http(path) or _HUB_DATASET.fullmatch(path):
            continue
        if path.startswith("hf://"):
            files += (
                find_url(path, manifest.pins, exclusion) if has_magic(path) or not format_of(path) else []
            )
        elif not re.search(r"\*[^/]*\.\w+$", path):  # `*.jsonl` says what it is after
            if "://" in path:
                files += find_url(path, manifest.pins, exclusion)
            else:
                files += find_files([_moved(path, manifest)], manifest.folder, exclusion, manifest.task)
    exclusion.refuse_unknown([*files, *(_as_it_is(file, manifest) or file for file in recorded)])
    on_hub = [file for file in files if file.path.startswith("hf://")]
    return may_be(unnamed_held_out(on_hub, _paths(manifest), keys["document"] != "file"))


def _no_document_read(manifest: Manifest) -> Sequence[str] | None:
    """Look for a file that describes the data, and for one that holds many documents."""
    files, typed = _recorded(manifest), {os.path.basename(path) for path in _paths(manifest)}
    if any(not is_data(file.name) and file.name not in typed for file in files):
        return _if_reached(manifest)
    keys = manifest.settings["dataset"]
    has_columns = keys["column"] or "column" in manifest.stats.get("source", {})
    texts = [f for f in files if f.is_plain_text or not (f.format or has_columns or is_code(f.name))]
    if not texts:
        return []
    from prep.text.readers.detect import why_no_document
    from prep.text.readers.framing import Content
    from prep.text.readers.plain import has_delimiters

    def is_suspect(file: SourceFile, whole: bool) -> bool:
        if not (now := _as_it_is(file, manifest)):
            return whole or not file.format
        return bool(why_no_document(content := Content.of(now), whole) or (whole and has_delimiters(content)))

    largest = sorted(texts, key=lambda file: -file.size)[:_OPENED]
    return may_be(any(is_suspect(file, keys["document"] == "file") for file in largest))


def _unclear_column(manifest: Manifest) -> Sequence[str] | None:
    from prep.text.prose import is_identifier
    from prep.text.readers.detect import choose_for_source

    keys, files = manifest.settings["dataset"], _recorded(manifest)
    tables = [file for file in files if not file.is_plain_text]
    if keys["column"] is not None or (files and not tables):
        return []
    if tables and (first := _as_it_is(tables[0], manifest)):
        choice = choose_for_source([first], ReadOptions(chats=manifest.task == "samples"))
        return _if_reached(manifest) if choice and choice.problem else []
    # The first table is remote, changed or gone, so check the documents that the manifest quotes.
    quoted = [each["text"] for each in manifest.stats.get("first_documents", {}).get("train", ())]
    quoted += ["".join(each) for each in manifest.stats.get("first_samples", ())]
    return may_be(
        all(map(is_identifier, quoted))
        or any(file.format in (FORMATS["csv"], FORMATS["tsv"]) for file in files)
    )


def _spaces_read(manifest: Manifest) -> Sequence[str] | None:
    tables = [file for file in _recorded(manifest) if file.format in (FORMATS["csv"], FORMATS["tsv"])]
    if not tables:
        return []
    from prep.text.readers.csv import find_header
    from prep.text.readers.framing import Content

    def is_suspect(file: SourceFile) -> bool:
        if not (now := _as_it_is(file, manifest)):
            return True
        separator = "," if file.format == FORMATS["csv"] else "\t"
        header = find_header(Content.of(now).head, True, separator, manifest.settings["dataset"]["column"])
        return bool(header and header.dialect.spaced)

    return may_be(any(map(is_suspect, tables[:_OPENED])))


def _binary_text_skipped(manifest: Manifest) -> list[str]:
    causes = (row["cause"] for row in manifest.stats["bad_rows"])
    return all_files(manifest, any(re.search(r"' is (large_)?binary(_view)?, not text", c) for c in causes))


SOURCE_CORRECTIONS = (
    Correction(5, "a file that two names or a link lead to was read twice", _file_read_twice),
    Correction(5, "a test or validation split was read with the other data", _held_out_read),
    Correction(
        5, "files of unknown type were left out, or a hub's test split was read", _files_unaccounted_for
    ),
    Correction(
        5,
        "an archive of pages, a dump, a table or a list of checksums was read as a document",
        _no_document_read,
    ),
    Correction(5, "the space after each separator of a CSV file was read as text", _spaces_read),
)
"""For every task that reads a dataset."""

CORRECTIONS = (
    Correction(
        2,
        "without dataset.column, a column that does not look like text was read, "
        "or a CSV's first row was dropped although it may be no header",
        _unclear_column,
    ),
    Correction(2, "a file whose text is stored as binary was skipped", _binary_text_skipped),
    *SOURCE_CORRECTIONS,
)
"""For `tokenize` and `samples`, which the first release had too."""


def _paths(manifest: Manifest) -> list[str]:
    return list(manifest.settings["dataset"]["path"])


def _recorded(manifest: Manifest) -> list[SourceFile]:
    return [SourceFile(entry) for entry in manifest.inputs if entry.role == "data"]


def _moved(path: str, manifest: Manifest) -> str:
    """Return where a local path or pattern is now, if the project was moved."""
    moved = manifest.moved(path)
    return moved if os.path.exists(re.split(r"/[^/]*[*?\[]", moved)[0]) else path


def _as_it_is(file: SourceFile, manifest: Manifest) -> SourceFile | None:
    """Return a local file if it is still there with its old size."""
    if not (os.path.isabs(file.path) and os.path.isfile(path := _moved(file.path, manifest))):
        return None
    return SourceFile(now) if (now := Input.of_file(path)).bytes == file.size else None


def _if_reached(manifest: Manifest) -> Sequence[str] | None:
    """Answer for a fault in one of the files. A budget may have ended the job before it."""
    return None if manifest.selection else all_files(manifest, True)
