"""Divides tensors among shards. A weight, its scales and its marker are never parted."""

import glob
import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from prep.checkpoints.checkpoint import INDEX, SUFFIX
from prep.checkpoints.header import S, Spec
from prep.core.names import natural_key, printable, some
from prep.core.units import show_size

log = logging.getLogger(__name__)

_OF_LAYER = re.compile(
    r"(.*\.|)(?:weight(?:_scale(?:_inv|_2)?|_zero_point|_shape|_packed|_g_idx|_global_scale)?"
    r"|weight\.(?:_data|_scale|_shift|absmax|quant_map|nested_\w+|quant_state\.\w+)|weight_format|SCB"
    r"|comfy_quant|scale_weight|scale_input|input_scale|output_scale|qweight|qzeros|scales|biases|g_idx)"
)
_OF_TENSOR = re.compile(r"(.+?)(?:_scale_inv|_scale|_scales|_blocks)")


def weight_of(name: str) -> str:
    """The name that a weight shares with its scales and its marker."""
    if found := _OF_LAYER.fullmatch(name):
        return f"{found[1]}weight"
    return found[1] if (found := _OF_TENSOR.fullmatch(name)) else name


def weight_groups(specs: Sequence[S]) -> list[list[S]]:
    """In the order of their first members."""
    groups: dict[str, list[S]] = {}
    for spec in specs:
        groups.setdefault(weight_of(spec.name), []).append(spec)
    return list(groups.values())


def pack(groups: Sequence[Sequence[S]], limit: int) -> list[list[S]]:
    """Fills shards in order. Only a group that is too large by itself passes the limit, and stands alone."""
    shards: list[list[S]] = [[]]
    held, oversized = 0, []
    for group in groups:
        size = sum(spec.bytes for spec in group)
        if shards[-1] and held + size > limit:
            shards.append([])
            held = 0
        shards[-1] += group
        held += size
        if size > limit:
            oversized.append(f"{printable(weight_of(group[0].name))} ({show_size(size)})")
    if oversized:
        log.warning(
            "Larger than shard_size (%s), so alone in an oversized shard: %s.",
            show_size(limit),
            some(oversized),
        )
    return shards


def shard_names(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05d}-of-{count:05d}{SUFFIX}" for number in range(1, count + 1)]


def shard_patterns(stem: str) -> list[str]:
    """Globs for all that a loader would take for this set's files."""
    return [f"{glob.escape(stem)}-[0-9]*-of-[0-9]*{SUFFIX}", glob.escape(stem + INDEX)]


def index_of(shards: Mapping[str, Sequence[Spec]], metadata: Mapping[str, Any]) -> bytes:
    weight_map = {spec.name: name for name, specs in shards.items() for spec in specs}
    body = {
        "metadata": {
            **metadata,
            "total_size": sum(spec.bytes for specs in shards.values() for spec in specs),
        },
        "weight_map": {name: weight_map[name] for name in sorted(weight_map, key=natural_key)},
    }
    return json.dumps(body, indent=2).encode() + b"\n"
