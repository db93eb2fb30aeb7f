"""The format of datatrove and nanotron: `.ds` shards of bare ids, each with an index and a metadata file."""

import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from prep.core.errors import InputError
from prep.core.quantities import show_count
from prep.engine.manifest import Manifest
from prep.stores.files import read_head
from prep.tokens.formats.format import Companion, Format, ShardInfo, check_coverage, index_path
from prep.tokens.stats import TokenizerRecord

if TYPE_CHECKING:
    from prep.tokens.formats.indexes import Shard


class _Metadata(NamedTuple):
    tokenizer: str
    dtype: str
    tokens: int


def _metadata_content(shard: "Shard") -> Iterator[bytes]:
    tokenizer = f"{shard.vocabulary.loadable}|{shard.dtype.itemsize}"
    yield f"{tokenizer}\n{shard.tokens}\n{show_count(shard.tokens)} tokens".encode()


_INDEX = Companion(".ds.index", lambda shard: (ends for _, ends in shard.spans()))
"""The token offset at which each document ends, in 64 bits."""
_METADATA = Companion(".ds.metadata", _metadata_content)


def _read_metadata(shard: Path) -> _Metadata | None:
    if not (path := shard.with_suffix(_METADATA.suffix)).exists():
        return None
    try:
        first, count = read_head(path, 1 << 16).decode().split("\n")[:2]
        name, width = first.rsplit("|", 1) if "|" in first else (first, "2")
        return _Metadata(name, {"2": "uint16", "4": "uint32"}[width], int(count))
    except (ValueError, KeyError):
        raise InputError(f"{path} does not give a tokenizer, a width and a count.") from None


def _read_info(shard: Path) -> ShardInfo | None:
    metadata = _read_metadata(shard)
    return ShardInfo(metadata.dtype, tokenizer=metadata.tokenizer) if metadata else None


def _count_documents(shard: Path, tokens: int) -> int:
    from prep.tokens.formats.indexes import last_of_ascending

    path = index_path(shard, _INDEX)
    count, rest = divmod(path.stat().st_size, 8)
    if rest:
        raise InputError(f"{path} is cut off within an entry.")
    check_coverage(path, last_of_ascending(path, 0, count), shard, tokens)
    if (metadata := _read_metadata(shard)) and metadata.tokens != tokens:
        raise InputError(
            f"{shard}.metadata counts {metadata.tokens:,} tokens, but the shard holds {tokens:,}."
        )
    return count


def _warnings(manifest: Manifest, tokenizer: TokenizerRecord) -> Iterator[str]:
    """Check the tokenizer, which nanotron loads by the name in `.ds.metadata` and whose EOS it splits at."""
    name = tokenizer.loadable
    problem = (
        f"nanotron loads the tokenizer that .ds.metadata names with transformers, which cannot load {name}."
    )
    if os.path.isabs(name) and name.endswith(".json"):
        yield f"{problem} Save it in a folder as tokenizer.json, and give that folder as tokenizer.name."
    elif "/" not in name and not os.path.isabs(name):
        command = shlex.join([sys.executable, "-m", "prep.tokenizers.export", name])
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


FORMAT = Format(
    "{split}/{number:05d}_{name}.ds",
    shard_tokens=1_000_000_000,
    companions=(_INDEX, _METADATA),
    read_info=_read_info,
    count_documents=_count_documents,
    warnings=_warnings,
)
