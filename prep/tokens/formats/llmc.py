"""The format of llm.c and modded-nanogpt: shards with a header of 256 int32."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prep.core.errors import InputError, SettingsError
from prep.engine.manifest import Manifest
from prep.stores.files import read_head
from prep.tokens.formats.format import Format, ShardInfo
from prep.tokens.stats import TokenizerRecord, token_stats

_FIELDS = struct.Struct("<3i")
"""The magic number, the version and the token count. The rest of the header is zeros."""
_HEADER_BYTES = 1024
_MAGIC_AND_VERSION = {2: (20240520, 1), 4: (20240801, 7)}
"""By the bytes per id."""
WIDTH_OF_MAGIC = {magic: width for width, (magic, _) in _MAGIC_AND_VERSION.items()}
_LARGEST_SHARD = 1_400_000_000  # the count is an int32, and a last shard may be half as large again


def _header(dtype: Any, tokens: int) -> bytes:
    return _FIELDS.pack(*_MAGIC_AND_VERSION[dtype.itemsize], tokens).ljust(_HEADER_BYTES, b"\0")


def _read_info(shard: Path) -> ShardInfo:
    magic, _, count = _FIELDS.unpack(read_head(shard, _FIELDS.size).ljust(_FIELDS.size))
    if magic not in WIDTH_OF_MAGIC:
        raise InputError(f"{shard} has no llm.c header.")
    width, size = WIDTH_OF_MAGIC[magic], shard.stat().st_size
    if count < 0 or size != _HEADER_BYTES + count * width:
        raise InputError(f"{shard} has {size:,} bytes, which are not the {count:,} tokens of its header.")
    return ShardInfo(f"<u{width}", _HEADER_BYTES)


def _check_settings(name: str, shard_tokens: int | None) -> None:
    if (shard_tokens or 0) > _LARGEST_SHARD:
        raise SettingsError(f"llmc's header cannot hold a shard_tokens above {_LARGEST_SHARD:,}.")


def _warnings(manifest: Manifest, tokenizer: TokenizerRecord) -> Iterator[str]:
    if token_stats(manifest)["dtype"] == "uint16" and any(entry.bytes >= 2**31 for entry in manifest.files):
        yield "llm.c's C loader cannot seek past 2 GiB in a shard. Lower shard_tokens to 700M or less."


FORMAT = Format(
    "{name}_{split}_{number:06d}.bin",
    shard_tokens=100_000_000,
    header=_header,
    wide_needs="llm.c's train_llama3.py reads them, but its C loader and modded-nanogpt do not",
    read_info=_read_info,
    check_settings=_check_settings,
    warnings=_warnings,
)
