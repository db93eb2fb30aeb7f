"""The table of the file formats that a dataset may hold. A new format is one entry here, and its reader."""

import re
from dataclasses import dataclass

from prep.core.signatures import Signature


@dataclass(frozen=True)
class TextFormat:
    description: str
    """Completes "it is ..." in an error."""
    reader: str = ""
    """`module:function`, from `Content` and `ReadOptions` to units. It is imported when first used."""
    suffixes: tuple[str, ...] = ()
    magic: bytes = b""
    """A pattern for the first bytes, after decompression. A match counts for more than the suffix."""
    remedy: str = ""
    """What to do with a file of a format that has no reader."""
    has_columns: bool = True
    has_parquet_footer: bool = False
    """Whether to prefetch the end of a remote file."""
    hub_builder: str | None = None
    """The builder of `datasets` that gives the same rows, so that prep can read its files directly."""
    libraries: tuple[str, ...] = ()
    """The distributions whose versions shape the text."""


FORMATS = {
    "lfs": TextFormat(
        "only a Git LFS pointer", magic=Signature.LFS_POINTER.pattern, remedy="run `git lfs pull`"
    ),
    "zip": TextFormat(
        "a zip archive or a spreadsheet", magic=Signature.ZIP.pattern, remedy="unpack it, or export it as CSV"
    ),
    "tar": TextFormat("a tar archive", magic=Signature.TAR.pattern, remedy="unpack it and name the folder"),
    "pdf": TextFormat("a PDF", magic=Signature.PDF.pattern, remedy="extract its text first"),
    "arc": TextFormat("an ARC archive of web pages", magic=rb"\s*filedesc://", remedy="convert it to WARC"),
    "parquet": TextFormat(
        "parquet",
        "prep.text.readers.tables:parquet_units",
        ("parquet", "pq", "parq"),
        Signature.PARQUET.pattern,
        has_parquet_footer=True,
        hub_builder="parquet",
    ),
    "arrow": TextFormat(
        "Arrow",
        "prep.text.readers.tables:arrow_units",
        ("arrow", "arrows", "feather", "ipc"),
        Signature.ARROW_FILE.pattern + b"|" + Signature.ARROW_STREAM.pattern,
        hub_builder="arrow",
    ),
    "json": TextFormat(
        "JSON",
        "prep.text.readers.json:json_units",
        ("jsonl", "ndjson", "jsonlines", "json"),
        hub_builder="json",
    ),
    "csv": TextFormat("CSV", "prep.text.readers.csv:csv_units", ("csv",), hub_builder="csv"),
    "tsv": TextFormat("TSV", "prep.text.readers.csv:tsv_units", ("tsv", "tab")),
    "text": TextFormat(
        "plain text",
        "prep.text.readers.plain:plain_units",
        ("txt", "text", "md", "markdown", "rst"),
        has_columns=False,
        hub_builder="text",
    ),
    "warc": TextFormat(
        "WARC",
        "prep.text.readers.crawls:warc_units",
        ("warc", "wet"),
        rb"\s*WARC/\d+\.\d+\r?\n",
        libraries=("fastwarc", "resiliparse"),
    ),
    "html": TextFormat(
        "HTML",
        "prep.text.readers.crawls:html_units",
        ("html", "htm", "xhtml"),
        has_columns=False,
        libraries=("resiliparse",),
    ),
}
_BY_SUFFIX = {suffix: each for each in FORMATS.values() for suffix in each.suffixes}
_COMPRESSED = frozenset({"gz", "gzip", "zst", "zstd", "bz2", "xz"})
_CODE = frozenset(
    """
    asm bash bat c cc cjs clj cmake cpp cs css cu cuh cxx dart erl ex exs f90 go gradle groovy h hpp hs ini java jl
    js jsx kt kts lean lua m mjs mm nim php pl pm proto ps1 py pyi pyx r rb rs scala scss sh sol sql svelte swift
    toml ts tsx vue yaml yml zig
    """.split()  # noqa: SIM905
)


def suffixes_of(name: str) -> tuple[str, str]:
    """Return a file name's suffixes for the format and for compression, in lower case. Either may be empty."""
    parts = name.lower().split(".")[1:]
    compression = parts.pop() if parts and parts[-1] in _COMPRESSED else ""
    return parts[-1] if parts else "", compression


def format_of(name: str) -> TextFormat | None:
    """Return the format that a file's name suggests."""
    return _BY_SUFFIX.get(suffixes_of(name)[0])


def format_by_magic(head: bytes) -> TextFormat | None:
    """Return the first format whose magic bytes a file starts with."""
    return next((each for each in FORMATS.values() if each.magic and re.match(each.magic, head)), None)


def is_code(name: str) -> bool:
    """Tell whether a file's name is that of source code."""
    return suffixes_of(name.rpartition("/")[2])[0] in _CODE


def is_markup(name: str) -> bool:
    """Tell whether a file's name is that of a page of a manual."""
    return suffixes_of(name)[0] in ("md", "markdown", "rst")
