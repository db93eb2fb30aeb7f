"""The table of text formats. To add one, write its reader in `readers/` and list it here."""

from dataclasses import dataclass

from prep.core.signatures import Signature

COMPRESSED = frozenset({"gz", "gzip", "zst", "zstd", "bz2", "xz"})
_CODE = frozenset(
    """
    asm bash bat c cc cjs clj cmake cpp cs css cu cuh cxx dart erl ex exs f90 go gradle groovy h hpp hs ini java jl
    js jsx kt kts lean lua m mjs mm nim php pl pm proto ps1 py pyi pyx r rb rs scala scss sh sol sql svelte swift
    toml ts tsx vue yaml yml zig
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Reader:
    function: str
    """`module:name` of a function from a `Stream` and `ReadOptions` to pieces. It is imported when first used."""
    extensions: tuple[str, ...]
    signatures: tuple[Signature, ...] = ()
    """The first bytes of a binary format. They count for more than the extension."""
    has_columns: bool = True
    has_parquet_footer: bool = False
    """Whether to prefetch the end of a remote file."""
    hub_builder: str | None = None
    """The builder of `datasets` that gives the same rows, so that prep can read its files directly."""


READERS = {
    "parquet": Reader(
        "prep.text.readers.tables:parquet_pieces",
        ("parquet", "pq", "parq"),
        (Signature.PARQUET,),
        has_parquet_footer=True,
        hub_builder="parquet",
    ),
    "arrow": Reader(
        "prep.text.readers.tables:arrow_pieces",
        ("arrow", "arrows", "feather", "ipc"),
        (Signature.ARROW_FILE, Signature.ARROW_STREAM),
        hub_builder="arrow",
    ),
    "json": Reader(
        "prep.text.readers.json:json_pieces", ("jsonl", "ndjson", "jsonlines", "json"), hub_builder="json"
    ),
    "csv": Reader("prep.text.readers.csv:csv_pieces", ("csv",), hub_builder="csv"),
    "tsv": Reader("prep.text.readers.csv:tsv_pieces", ("tsv", "tab")),
    "text": Reader(
        "prep.text.readers.plain:plain_pieces",
        ("txt", "text", "md", "markdown", "rst"),
        has_columns=False,
        hub_builder="text",
    ),
}
_BY_EXTENSION = {extension: name for name, reader in READERS.items() for extension in reader.extensions}


def extensions(name: str) -> tuple[str, str]:
    """Return a file name's extensions for the format and for compression, in lower case. Either may be empty."""
    parts = name.lower().split(".")[1:]
    compression = parts.pop() if parts and parts[-1] in COMPRESSED else ""
    return parts[-1] if parts else "", compression


def format_of(name: str) -> str | None:
    """Return the key in `READERS` that a file's name suggests."""
    return _BY_EXTENSION.get(extensions(name)[0])


def is_code(name: str) -> bool:
    """Tell whether a file's name is that of source code."""
    return extensions(name.rpartition("/")[2])[0] in _CODE
