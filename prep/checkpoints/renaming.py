"""Gives a trainer's own tensors the names and the layout that transformers expects, by a table of rules.

Nothing is computed: a transposed, divided or permuted tensor is a view of the source's bytes.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from prep.checkpoints.architectures import Config, Shape, stated
from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.header import BITS, WIDE_FLOATS, Tensor
from prep.checkpoints.readers.archives import Strided
from prep.core.errors import InputError, SettingsError
from prep.core.settings import flag, key, list_of, one_of, parse_settings, text
from prep.core.untrusted import printable
from prep.core.yaml_files import read_yaml

NUMBER = "#"
"""In a rule's names, this stands for the number of a block or of an expert."""
_VALUES = re.compile(r"(^|\.)(v|v_proj|wv|value)(\.weight|\.bias)?$")
_PARTIAL = "partial_rotary_factor"


@dataclass(frozen=True)
class Renaming:
    """What becomes of a tensor, or of all those below a module."""

    to: tuple[str, ...] = key(
        (), list_of(text), "The new name, several for a fused tensor, or none to drop it."
    )
    transpose: bool = key(False, flag, "Swap the axes of a matrix, or of each in a stack.")
    permute: bool = key(
        False, flag, "Turn queries and keys from RoPE on neighbouring pairs to RoPE on halves."
    )
    split: str = key(
        "rows",
        one_of("rows", "stack", "kv_heads"),
        "How fused parts lie: one after another, along an axis of their own, or grouped by KV head.",
    )


Renamings = Mapping[str, Renaming]


def read_renamings(path: str) -> Renamings:
    """Read a YAML file that maps each old name to a new one, to null, or to the keys of a `Renaming`."""
    body = read_yaml(Path(path))
    if not (isinstance(body, dict) and body):
        raise SettingsError(
            f"{path} must map old names to new ones, as in `blocks.#.norm: model.layers.#.norm`."
        )
    rules = {}
    for name, value in body.items():
        try:
            rule = parse_settings(Renaming, value if isinstance(value, dict) else {"to": value})
            if value is not None and not rule.to:
                raise SettingsError("give its new name with `to`, or null to drop it.")
            if not all(map(str.isprintable, rule.to)):
                raise SettingsError("a new name must consist of printable characters.")
            if any(each.count(NUMBER) - str(name).count(NUMBER) not in (0, 1) for each in rule.to):
                raise SettingsError(
                    f"a new name needs as many {NUMBER} as the old one, or one more for experts."
                )
        except SettingsError as error:
            raise SettingsError(f"{path}, {printable(str(name))}: {error}") from None
        rules[str(name)] = rule
    return rules


@dataclass(frozen=True)
class Renamed:
    checkpoint: Checkpoint
    unmatched: list[str]
    """The tensors that no rule names, which keep their names."""
    unused: list[str]
    """The rules that name no tensor."""


def apply_renamings(checkpoint: Checkpoint, rules: Renamings, config: Config) -> Renamed:
    """Apply to each tensor the longest rule that is its name, or that of a module above it."""
    patterns = {
        name: re.compile(r"(\d+)".join(map(re.escape, name.split(NUMBER))) + r"(\..*|)")
        for name in sorted(rules, key=len, reverse=True)
    }
    found, unmatched, dropped, used = dict[str, Tensor](), [], [], set[str]()
    for tensor in checkpoint.tensors:
        parts = [tensor]
        for name, pattern in patterns.items():
            if match := pattern.fullmatch(tensor.name):
                used.add(name)
                parts = list(_parts(tensor, rules[name], match.groups(), config))
                dropped += [] if parts else [tensor.name]
                break
        else:
            unmatched.append(tensor.name)
        for part in parts:
            if found.setdefault(part.name, part) is not part or part.name == "__metadata__":
                raise SettingsError(f"rename would give two tensors the name {printable(part.name)}.")
    origin = replace(checkpoint.origin, left_out=(*checkpoint.origin.left_out, *dropped))
    new = replace(checkpoint.with_tensors(found.values()), origin=origin)
    return Renamed(new, unmatched, [name for name in rules if name not in used])


def _parts(tensor: Tensor, rule: Renaming, groups: Sequence[str], config: Config) -> Iterator[Tensor]:
    *numbers, ending = groups
    if not rule.to:
        return
    if tensor.dtype not in WIDE_FLOATS and len(tensor.shape) > 1:
        raise InputError(
            f"{printable(tensor.name)} is {tensor.dtype}, and rename takes only unquantised weights."
        )
    has_experts = rule.to[0].count(NUMBER) > len(numbers)
    for expert, whole in enumerate(_unstacked(tensor) if has_experts else [tensor]):
        if rule.transpose and len(whole.shape) > 1:
            *stack, rows, width = whole.shape
            axes = math.prod(stack), width, rows
            whole = _view(whole, 0, axes, (rows * width, 1, width), (*stack, width, rows))
        parts = _divided(whole, len(rule.to), rule.split, config) if len(rule.to) > 1 else [whole]
        for place, (name, part) in enumerate(zip(rule.to, parts, strict=True)):
            for number in (*numbers, str(expert)):
                name = name.replace(NUMBER, number, 1)
            is_values = place == 2 or (len(parts) > 1 and _VALUES.search(name))
            yield replace(
                _permuted(part, config) if rule.permute and not is_values else part, name=name + ending
            )


def _unstacked(tensor: Tensor) -> list[Tensor]:
    if len(tensor.shape) < 2 or not tensor.size:
        raise _misshapen(tensor, "a stack of tensors")
    count, *shape = tensor.shape
    return [
        replace(tensor, shape=(*shape,), start=tensor.start + n * tensor.bytes // count) for n in range(count)
    ]


def _divided(tensor: Tensor, count: int, split: str, config: Config) -> list[Tensor]:
    """Take a fused tensor apart. Three parts are queries, keys and values, and any others are of one size."""
    if split == "stack":
        if tensor.shape[:1] != (count,):
            raise _misshapen(tensor, f"a stack of {count}")
        return _unstacked(tensor)
    shares, groups = [1] * count, 1
    if count == 3 or split == "kv_heads":
        heads, kv_heads, _ = _heads(config)
        shares[0], groups = heads // kv_heads, kv_heads if split == "kv_heads" else 1
    if not (tensor.shape and tensor.size) or tensor.shape[0] % (groups * sum(shares)):
        raise _misshapen(tensor, f"divisible in the ratio {':'.join(map(str, shares))}")
    rows, group = tensor.shape[0] // sum(shares), tensor.size // groups
    step = group // sum(shares)
    return [
        _view(
            tensor,
            sum(shares[:n]) * step,
            (groups, share * step),
            (group, 1),
            (share * rows, *tensor.shape[1:]),
        )
        for n, share in enumerate(shares)
    ]


def _permuted(tensor: Tensor, config: Config) -> Tensor:
    """Put the even rows of each head before its odd ones."""
    size, rope = _heads(config)[2], stated(config, "rope_parameters")
    for share in stated(config, _PARTIAL), rope.get(_PARTIAL) if isinstance(rope, dict) else None:
        if share not in (None, 1):
            raise InputError(
                f"rename permutes whole heads, and the config has {_PARTIAL}={printable(str(share))}."
            )
    if size % 2 or not tensor.shape or tensor.shape[0] % size:
        raise _misshapen(tensor, f"made of heads of {size} rows")
    row = math.prod(tensor.shape[1:])
    axes = (tensor.shape[0] // size, 2, size // 2, row)
    return _view(tensor, 0, axes, (size * row, row, 2 * row, 1), tensor.shape)


def _heads(config: Config) -> tuple[int, int, int]:
    """Return the number of query heads, that of KV heads, and the size of one."""
    heads, width = stated(config, "num_attention_heads"), stated(config, "hidden_size")
    kv_heads, size = stated(config, "num_key_value_heads") or heads, stated(config, "head_dim")
    if not all(type(each) is int and each > 0 for each in (heads, kv_heads, size or width)):
        raise SettingsError(
            "rename needs the number of attention heads. Name a model with the same config in base_model."
        )
    return heads, kv_heads, size or max(1, width // heads)


def _misshapen(tensor: Tensor, wanted: str) -> InputError:
    return InputError(f"rename: {printable(tensor.name)} is {list(tensor.shape)}, which is not {wanted}.")


@dataclass(frozen=True, eq=False)
class _TensorBytes:
    """A tensor as a `ByteSource` that starts with it, since it may lie unaligned in its own."""

    tensor: Tensor

    @property
    def shown(self) -> str:
        return self.tensor.source.shown

    def read(self, start: int, length: int) -> bytes:
        return self.tensor.read(start, length)

    def peek(self, start: int, length: int) -> bytes:
        return self.tensor.source.peek(self.tensor.start + start, length)


def _view(tensor: Tensor, offset: int, axes: Shape, strides: Shape, shape: Shape) -> Tensor:
    source = Strided.of(_TensorBytes(tensor), BITS[tensor.dtype] // 8, offset, axes, strides)
    return Tensor(tensor.name, tensor.dtype, shape, source, 0)
