"""The token files that trainers read. Each format is one entry of `FORMATS`, at the end of this file.

An entry says how its files are named, written, recognised, read and checked.
numpy is imported inside functions, because listing the formats is part of start-up.
"""

from __future__ import annotations

import gzip
import os
import re
import shlex
import struct
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

from prep.core.errors import InputError, OutputError, SettingsError, one_line
from prep.core.quantities import show_count
from prep.core.signatures import Signature
from prep.engine.manifest import Manifest
from prep.stores.paths import AnyPath, file_at, head_of
from prep.tokens.stats import TokenizerRecord, token_stats

if TYPE_CHECKING:
    import numpy as np

    from prep.core.arrays import Array


@dataclass(frozen=True)
class TokenFormat:
    shard: str
    """The name of a file of ids, with the fields `split`, `name` and `number`."""
    recognise: Callable[[AnyPath, bool], bool] = lambda path, named: False
    """Tells whether a file with a shard's suffix and no manifest is one. `named` is false within a folder."""
    shard_tokens: int | None = None
    """The default size of a shard, or None if the trainer reads one file per split."""
    header: Callable[[np.dtype[Any], int], bytes] | None = None
    """Makes a shard's header from its id type and token count. See `packed`."""
    companions: tuple[Companion, ...] = ()
    narrow_vocabulary: int = 1 << 16
    """The largest vocabulary whose ids are stored in 16 bits."""
    wide: str = "uint32"
    """The id type for larger vocabularies."""
    wide_needs: str | None = None
    """What the user must do to read those, if the usual reader takes only 16 bits."""
    read_info: Callable[[AnyPath], ShardInfo | None] = lambda shard: None
    """Reads a shard's header or companions. Raises InputError if they are damaged."""
    count_documents: Callable[[AnyPath, int], int | None] = lambda shard, tokens: None
    """Counts the documents in a shard's index, if it has one. Raises InputError if the two disagree."""
    check_settings: Callable[[str, int | None], None] = lambda name, shard_tokens: None
    """Raises SettingsError for a `name` or `shard_tokens` that the trainer cannot handle."""
    warnings: Callable[[Manifest, TokenizerRecord], Iterable[str]] = lambda manifest, tokenizer: ()
    """Says what the user must change before the trainer can read an artifact."""
    val_sets_warning: str | None = None
    """The same, for an artifact with several validation sets."""

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.shard).suffix

    @property
    def packed(self) -> bool:
        """Tell whether the EOT precedes each document and documents span shards. A header implies both."""
        return self.header is not None

    def dtype(self, vocabulary: int) -> str:
        return "uint16" if vocabulary <= self.narrow_vocabulary else self.wide


class Companion(NamedTuple):
    """A file that is written next to each shard."""

    suffix: str
    """Replaces the last suffix of the shard's name."""
    content: Callable[[TokenShard], Iterator[Any]]
    """Yields the file's bytes, or arrays of them."""


class ShardInfo(NamedTuple):
    """What a shard's header or companions say about it."""

    dtype: Any
    offset: int = 0
    """The byte at which the ids start."""
    tokenizer: str | None = None


@dataclass(frozen=True)
class TokenShard:
    """A finished shard, from which its companions are written."""

    name: str
    documents: int
    lengths: Callable[[], Iterator[Array]]
    """Yields those of the documents, batch by batch."""
    tokens: int
    dtype: np.dtype[Any]
    vocabulary: TokenizerRecord

    def spans(self) -> Iterator[tuple[Array, Array]]:
        """Yield the documents' starts and ends, in tokens, batch by batch."""
        from prep.tokenizers.documents import blocks

        before = 0
        for lengths in (block for batch in self.lengths() for block in blocks(batch, 1 << 16)):
            ends = before + lengths.cumsum(dtype="<i8")
            yield ends - lengths, ends
            before = int(ends[-1])


def _may_be_bare_ids(path: AnyPath, named: bool) -> bool:
    """Ids without a header have no signature, so in a folder only a name such as `train` marks them."""
    return named or bool(
        re.search(r"(?<![a-z])(train|val|valid|validation|test)(?![a-z])", path.name.lower())
    )


def _check_size(shard: AnyPath, needed: int, tokens: int) -> None:
    if (size := shard.stat().st_size) != needed or tokens < 0:
        raise InputError(f"{shard} has {size:,} bytes, which are not the {tokens:,} tokens of its header.")


def _index_of(shard: AnyPath, suffix: str) -> AnyPath:
    if not (path := shard.with_suffix(suffix)).is_file():
        raise InputError(f"{shard} lacks its index, {path.name}.")
    return path


def _check_coverage(index: AnyPath, covered: int, shard: AnyPath, tokens: int) -> None:
    if covered != tokens:
        raise InputError(f"{index} covers {covered:,} tokens, but {shard.name} holds {tokens:,}.")


def _read_integers(path: AnyPath, width: int, offset: int, count: int) -> Iterator[Array]:
    """Read `count` signed integers from a byte offset of a file, as arrays of bounded size."""
    import numpy as np

    file = file_at(path)
    for at in range(0, count, step := 1 << 18):
        yield np.frombuffer(file.read(offset + at * width, min(step, count - at) * width), f"<i{width}")


def _last_of_ascending(path: AnyPath, offset: int, count: int) -> int:
    """Check that `count` int64 in an index never decrease, and return the last."""
    last = 0
    for ends in _read_integers(path, 8, offset, count):
        if ends[0] < last or (ends[1:] < ends[:-1]).any():
            raise InputError(f"{path} has a document that ends before it starts.")
        last = int(ends[-1])
    return last


# nanoGPT reads `train.bin` and `val.bin`, with bare ids.


def _nanogpt_warnings(manifest: Manifest, tokenizer: TokenizerRecord) -> Iterator[str]:
    if tokenizer.size > 50_304:
        yield f"nanoGPT assumes a vocabulary of 50,304: raise its vocab_size to {tokenizer.size:,} or more."


# llm.c and modded-nanogpt read shards with a header of 256 int32: a magic number, a version, the count, zeros.

_LLMC_FIELDS, _LLMC_HEADER = struct.Struct("<3i"), 1024
_LLMC_MAGIC_AND_VERSION = {2: (20240520, 1), 4: (20240801, 7)}
"""By the bytes per id."""
_LLMC_WIDTHS = {magic: width for width, (magic, _) in _LLMC_MAGIC_AND_VERSION.items()}
_LLMC_LARGEST = 1_400_000_000  # the count is an int32, and a last shard may be half as large again


def _llmc_header(dtype: Any, tokens: int) -> bytes:
    return _LLMC_FIELDS.pack(*_LLMC_MAGIC_AND_VERSION[dtype.itemsize], tokens).ljust(_LLMC_HEADER, b"\0")


def _llmc_info(shard: AnyPath) -> ShardInfo:
    magic, _, count = _LLMC_FIELDS.unpack(head_of(shard, _LLMC_FIELDS.size).ljust(_LLMC_FIELDS.size))
    if (width := _LLMC_WIDTHS.get(magic)) is None:
        raise InputError(f"{shard} has no llm.c header.")
    _check_size(shard, _LLMC_HEADER + count * width, count)
    return ShardInfo(f"<u{width}", _LLMC_HEADER)


def _llmc_settings(name: str, shard_tokens: int | None) -> None:
    if (shard_tokens or 0) > _LLMC_LARGEST:
        raise SettingsError(f"llmc's header cannot hold a shard_tokens above {_LLMC_LARGEST:,}.")


def _llmc_warnings(manifest: Manifest, tokenizer: TokenizerRecord) -> Iterator[str]:
    if token_stats(manifest)["dtype"] == "uint16" and any(entry.bytes >= 2**31 for entry in manifest.files):
        yield "llm.c's C loader cannot seek past 2 GiB in a shard. Lower shard_tokens to 700M or less."


# build-nanogpt reads shards that are `.npy` arrays of one dimension.


def _npy_header(dtype: Any, tokens: int) -> bytes:
    from prep.core.arrays import npy_header

    return npy_header(dtype.str, (tokens,))


def _is_npy(path: AnyPath, named: bool) -> bool:
    from prep.core.arrays import read_npy_header

    if not _may_be_bare_ids(path, named):
        return False
    try:
        with path.open("rb") as file:
            header = read_npy_header(file)
    except ValueError:
        return False
    return len(header.shape) == 1 and header.dtype.kind in "iu"


def _npy_info(shard: AnyPath) -> ShardInfo:
    from prep.core.arrays import read_npy_header

    try:
        with shard.open("rb") as file:
            header = read_npy_header(file)
        if header.end > shard.stat().st_size:
            raise ValueError(f"its header asks for {header.end:,} bytes")
    except ValueError as error:
        raise InputError(f"{shard} has a damaged npy header, or is cut off ({one_line(error)}).") from None
    if header.dtype.kind not in "iu":
        raise InputError(f"{shard} holds {header.dtype.name}, not ids.")
    _check_size(shard, header.end, header.size)
    return ShardInfo(header.dtype, header.offset)


def _npy_settings(name: str, shard_tokens: int | None) -> None:
    if re.search("train|val", name):
        raise SettingsError(
            f"name={name} cannot hold 'train' or 'val': npy's reader tells the splits by these words."
        )


# Megatron reads a `.bin` of bare ids and an `.idx` for each split. After its header, the index has each
# sequence's length (int32), each sequence's byte offset (int64), and the documents' bounds in sequences (int64).

_IDX_HEADER, _IDX_MAGIC_AND_VERSION = struct.Struct("<9sQBQQ"), (b"MMIDIDX\0\0", 1)
_IDX_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_IDX_CODES = {name: code for code, name in _IDX_DTYPES.items()}


def _megatron_index(shard: TokenShard) -> Iterator[Any]:
    import numpy as np

    count = shard.documents
    yield _IDX_HEADER.pack(*_IDX_MAGIC_AND_VERSION, _IDX_CODES[shard.dtype.name], count, count + 1)
    for starts, ends in shard.spans():
        if (ends - starts).max() >= 2**31:
            raise OutputError("megatron's index cannot hold a document of 2**31 tokens or more. Split it.")
        yield (ends - starts).astype("<i4")
    for starts, _ in shard.spans():
        yield starts * shard.dtype.itemsize
    for first in range(0, count + 1, 1 << 20):
        yield np.arange(first, min(first + (1 << 20), count + 1), dtype="<i8")


def _is_megatron(path: AnyPath, named: bool) -> bool:
    by_name = path.name.lower().endswith("_text_document.bin")
    return by_name or Signature.MEGATRON_INDEX.matches(head_of(path.with_suffix(".idx")))


def _megatron_header(index: AnyPath) -> tuple[str, int, int]:
    """Return an index's id type, its number of sequences and its number of document bounds."""
    head = head_of(index, _IDX_HEADER.size).ljust(_IDX_HEADER.size)
    magic, version, code, count, bounds = _IDX_HEADER.unpack(head)
    if (magic, version) != _IDX_MAGIC_AND_VERSION or code not in _IDX_DTYPES:
        raise InputError(f"{index} has no valid Megatron header.")
    size, needed = index.stat().st_size, _IDX_HEADER.size + 12 * count + 8 * bounds
    if size not in (needed, needed + count):  # a multimodal index adds one byte per sequence
        raise InputError(f"{index} has {size:,} bytes, but its {count:,} sequences take {needed:,}.")
    return _IDX_DTYPES[code], count, bounds


def _megatron_documents(shard: AnyPath, tokens: int) -> int:
    import numpy as np

    dtype, count, bounds = _megatron_header(index := _index_of(shard, ".idx"))
    at, end = _IDX_HEADER.size, 0
    columns = _read_integers(index, 4, at, count), _read_integers(index, 8, at + 4 * count, count)
    for lengths, offsets in zip(*columns, strict=True):
        ends = end + np.cumsum(lengths, dtype=np.int64)
        if lengths.min() < 0 or (offsets != (ends - lengths) * np.dtype(dtype).itemsize).any():
            raise InputError(f"{index} has offsets that do not follow from its lengths.")
        end = int(ends[-1])
    if _last_of_ascending(index, at + 12 * count, bounds) != count:
        raise InputError(f"{index} has documents that do not cover its {count:,} sequences.")
    _check_coverage(index, end, shard, tokens)
    return max(0, bounds - 1)


# datatrove and nanotron read `.ds` shards of bare ids. Each has an index of the documents' ends (int64),
# and a metadata file with the tokenizer, the bytes per id and the count.


def _datatrove_metadata(shard: TokenShard) -> Iterator[bytes]:
    tokenizer = f"{shard.vocabulary.loadable}|{shard.dtype.itemsize}"
    yield f"{tokenizer}\n{shard.tokens}\n{show_count(shard.tokens)} tokens".encode()


def _read_datatrove_metadata(shard: AnyPath) -> tuple[ShardInfo | None, int | None]:
    if not (path := shard.with_suffix(".ds.metadata")).exists():
        return None, None
    try:
        first, count = head_of(path, 1 << 16).decode().split("\n")[:2]
        name, width = first.rsplit("|", 1) if "|" in first else (first, "2")
        return ShardInfo({"2": "uint16", "4": "uint32"}[width], tokenizer=name), int(count)
    except (ValueError, KeyError):
        raise InputError(f"{path} does not give a tokenizer, a width and a count.") from None


def _datatrove_documents(shard: AnyPath, tokens: int) -> int:
    count, rest = divmod((index := _index_of(shard, ".ds.index")).stat().st_size, 8)
    if rest:
        raise InputError(f"{index} is cut off within an entry.")
    _check_coverage(index, _last_of_ascending(index, 0, count), shard, tokens)
    if (stated := _read_datatrove_metadata(shard)[1]) not in (None, tokens):
        raise InputError(f"{shard}.metadata counts {stated:,} tokens, but the shard holds {tokens:,}.")
    return count


def _datatrove_warnings(manifest: Manifest, tokenizer: TokenizerRecord) -> Iterator[str]:
    """Check the tokenizer, which nanotron loads by the name in `.ds.metadata` and whose EOS it splits at."""
    name = tokenizer.loadable
    problem = (
        f"nanotron loads the tokenizer that .ds.metadata names with transformers, which cannot load {name}."
    )
    if "://" in name or (os.path.isabs(name) and name.endswith(".json")):
        yield f"{problem} Save it in a folder as tokenizer.json, and give that folder as tokenizer.name."
    elif "/" not in name and not os.path.isabs(name):
        command = shlex.join([sys.executable, "-m", "prep.tokens.encoding.export", name])
        yield (
            f"{problem} Run this in the folder where nanotron starts, to save it there as ./{name}, "
            f"and set tokenizer_name_or_path to {name}:\n  {command}"
        )
    if "@" in tokenizer.name and not os.path.isabs(tokenizer.name):
        yield f"nanotron will load {name} at its main branch: .ds.metadata has no place for a revision."
    if tokenizer.named_eos not in (None, tokenizer.eot):
        yield (
            f"nanotron restarts positions after the tokenizer's own EOS (id {tokenizer.named_eos}), but these "
            f"documents end in id {tokenizer.eot}. Give a copy of the tokenizer with that EOS as tokenizer.name."
        )


# OLMo and Dolma read `.npy` shards of bare ids, with no header. Each has a gzipped CSV index.


def _olmo_index(shard: TokenShard) -> Iterator[bytes]:
    """Yield rows of start, end, id, file and row. They name the shard, so they do not depend on the source."""
    stem, compressor, row = PurePosixPath(shard.name).stem, zlib.compressobj(1, wbits=31), 1
    for starts, ends in shard.spans():
        spans, name = enumerate(zip(starts.tolist(), ends.tolist(), strict=True), row), shard.name
        yield compressor.compress(
            "".join(f"{start},{end},{stem}-{n},{name},{n}\r\n" for n, (start, end) in spans).encode()
        )
        row += len(ends)
    yield compressor.flush()


def _is_olmo(path: AnyPath, named: bool) -> bool:
    marked = path.name.lower().startswith("part-") or path.with_suffix(".csv.gz").exists()
    return marked and not Signature.NPY.matches(head_of(path))


def _olmo_documents(shard: AnyPath, tokens: int) -> int:
    index, count, last = _index_of(shard, ".csv.gz"), 0, 0
    try:
        with index.open("rb") as compressed, gzip.open(compressed) as file:
            for count, line in enumerate(iter(lambda: file.readline(1 << 20), b""), 1):
                start, end = map(int, line.split(b",", 2)[:2])
                if start != last or end < start:
                    raise InputError(f"{index} has {start:,} to {end:,} in row {count:,}, after {last:,}.")
                last = end
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{index} is damaged or cut off ({error}).") from None
    _check_coverage(index, last, shard, tokens)
    return count


FORMATS = {
    "nanogpt": TokenFormat(
        "{split}.bin",
        _may_be_bare_ids,
        wide_needs="nanoGPT would read each as two ids, unless np.uint16 in its get_batch becomes np.uint32",
        warnings=_nanogpt_warnings,
        val_sets_warning=(
            "nanoGPT reads a val.bin beside train.bin, and val=each writes none. Link one from val/ there."
        ),
    ),
    "llmc": TokenFormat(
        "{name}_{split}_{number:06d}.bin",
        lambda path, named: int.from_bytes(head_of(path, 4), "little") in _LLMC_WIDTHS,
        shard_tokens=100_000_000,
        header=_llmc_header,
        wide_needs="llm.c's train_llama3.py reads them, but its C loader and modded-nanogpt do not",
        read_info=_llmc_info,
        check_settings=_llmc_settings,
        warnings=_llmc_warnings,
    ),
    "npy": TokenFormat(
        "{name}_{split}_{number:06d}.npy",
        _is_npy,
        shard_tokens=100_000_000,
        header=_npy_header,
        read_info=_npy_info,
        check_settings=_npy_settings,
        val_sets_warning=(
            "build-nanogpt takes every entry with `val` in its name for a shard, the folder val too. "
            "Give its val loader one of the folders in val/ as data_root."
        ),
    ),
    "megatron": TokenFormat(
        "{split}_text_document.bin",
        _is_megatron,
        companions=(Companion(".idx", _megatron_index),),
        narrow_vocabulary=65_499,
        wide="int32",
        read_info=lambda shard: ShardInfo(_megatron_header(_index_of(shard, ".idx"))[0]),
        count_documents=_megatron_documents,
    ),
    "datatrove": TokenFormat(
        "{split}/{number:05d}_{name}.ds",
        lambda path, named: True,
        shard_tokens=1_000_000_000,
        companions=(
            Companion(".ds.index", lambda shard: (ends for _, ends in shard.spans())),
            Companion(".ds.metadata", _datatrove_metadata),
        ),
        read_info=lambda shard: _read_datatrove_metadata(shard)[0],
        count_documents=_datatrove_documents,
        warnings=_datatrove_warnings,
    ),
    "olmo": TokenFormat(
        "{split}/part-0-{number:05d}.npy",
        _is_olmo,
        shard_tokens=1_000_000_000,
        companions=(Companion(".csv.gz", _olmo_index),),
        count_documents=_olmo_documents,
    ),
}
