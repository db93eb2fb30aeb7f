"""Opens a GGUF model, in one file or a split set, and chooses the tensors that can be decoded with certainty."""

import hashlib
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from prep.core.errors import InputError, InputUnavailable, SettingsError, nearest, not_found
from prep.core.settings import matches
from prep.core.untrusted import natural_key, printable, some
from prep.ggml.header import FLOATS, LAST_SHARED_ID, GgufHeader, GgufTensor, read_header
from prep.stores.files import File, Input, LocalFile
from prep.stores.hub import resolve_hub_url

_PART = re.compile(r"(?P<stem>.*?)-[0-9]{5}-of-(?P<count>[0-9]{5})(?P<rest>\.gguf(?:[?#].*)?)", re.I)


@dataclass(frozen=True)
class GgufModel:
    metadata: dict[str, Any]
    tensors: list[GgufTensor]
    inputs: list[Input]
    refused: dict[str, str]
    """Why each tensor that cannot be decoded is refused, by name."""

    def shape(self, tensor: GgufTensor) -> tuple[int, ...]:
        """Return a tensor's shape in numpy's order. For a tensor that ComfyUI reshaped, return the original."""
        original = self.metadata.get(f"comfy.gguf.orig_shape.{tensor.name}")
        if (
            isinstance(original, list)
            and original
            and all(type(length) is int and length >= 0 for length in original)
            and math.prod(original) == tensor.size
            and math.prod(filter(None, original)) < 2**63  # numpy's limit, even for an empty array
        ):
            return tuple(original)
        return tensor.dimensions[::-1]


def open_model(location: str, pins: Mapping[str, str] | None = None) -> GgufModel:
    """Read the headers of a model, given any one of its parts or a folder with one model."""
    inputs, pins = [], dict(pins or {})
    if location.startswith("hf://"):
        inputs.append(repository := resolve_hub_url(location, pins))
        pins[repository.path] = str(repository.version)  # so that all parts come from one commit
    given = read_header(_find(location, pins))
    if ".gguf" not in os.path.basename(location).lower() or os.path.isdir(location):
        location = given.file.input.path
    headers = _all_parts(location, given, pins)
    tensors = [tensor for header in headers for tensor in header.tensors]
    if repeated := [name for name, count in Counter(tensor.name for tensor in tensors).items() if count > 1]:
        raise InputError(f"{location} has more than one tensor called {some(repeated)}.")
    for header in headers if len(headers) > 1 else ():
        if (stated := header.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
            raise InputError(
                f"The parts of {location} hold {len(tensors):,} tensors, but {header.file.input.path} "
                f"states {stated!r}. Download them again."
            )
    metadata = {name: value for header in reversed(headers) for name, value in header.metadata.items()}
    return GgufModel(
        metadata, tensors, inputs or [header.file.input for header in headers], find_refusals(tensors)
    )


def _all_parts(location: str, given: GgufHeader, pins: Mapping[str, str]) -> list[GgufHeader]:
    count = given.metadata.get("split.count", 1)
    if count in (0, 1):
        return [given]
    match = _PART.fullmatch(location)
    if not match or type(count) is not int or int(match["count"]) != count:
        raise InputError(
            f"{location} is one of {count!r} parts, but is not named like one, so the others cannot be found.\n"
            "Name them <stem>-00001-of-0000N.gguf."
        )
    headers = []
    for number in range(1, count + 1):
        part = f"{match['stem']}-{number:05d}-of-{count:05d}{match['rest']}"
        try:
            header = given if part == location else read_header(_find(part, pins))
        except InputUnavailable as error:
            raise InputUnavailable(f"Part {number} of {count} is missing: {error}") from None
        if (header.metadata.get("split.no"), header.metadata.get("split.count")) != (number - 1, count):
            raise InputError(f"{part} is not part {number} of {count} by its own header. Download it again.")
        headers.append(header)
    return headers


def _find(location: str, pins: Mapping[str, str]) -> File:
    """Return the file at a path or URL or, for a folder with one model, its first part."""
    if "://" in location:
        from prep.engine.lineage import find

        if len(files := find(location, pins)) == 1:
            return files[0]
        by_name: dict[str, File] = {file.url: file for file in files if file.url.lower().endswith(".gguf")}
        problem = "must name one GGUF file. It has"
    elif os.path.isdir(location):
        paths = (path for path in Path(location).glob("*.gguf") if not path.name.startswith("."))
        by_name = {str(path): LocalFile(Input.of_file(path)) for path in paths}
        problem = "is a folder. Name one GGUF file; it has"
    elif os.path.isfile(location):
        return LocalFile(Input.of_file(location))
    else:
        raise not_found(location, suggest=not _PART.fullmatch(location))
    names = sorted(by_name, key=natural_key)
    if len({part["stem"] if (part := _PART.fullmatch(name)) else name for name in names}) != 1:
        raise InputError(f"{location} {problem} {some(map(os.path.basename, names), 20) or 'none'}.")
    return by_name[names[0]]


_LISTED = 20


def find_refusals(tensors: Sequence[GgufTensor]) -> dict[str, str]:
    """Return the reason for each refused tensor, by name. A reason reads as the rest of a sentence.

    Forks of llama.cpp reuse type ids with other block sizes. Only the gap to the next tensor reveals this.
    """
    confirmed = {tensor.type_id for tensor in tensors if tensor.size and tensor.fits}
    reasons = {tensor.name: why for tensor in tensors if (why := _reason(tensor, confirmed))}
    # Padding can hide a small tensor's other block size, so the largest mismatch of its type decides.
    mismatches = [each for each in tensors if each.name in reasons and each.type and not each.fits]
    largest = {each.type_id: each for each in sorted(mismatches, key=lambda each: each.size)}
    for tensor in tensors:
        mismatch = largest.get(tensor.type_id)
        if mismatch and tensor.size and tensor.name not in reasons and _may_share_layout(tensor, mismatch):
            reasons[tensor.name] = (
                f"has the type id {tensor.type_id} of {printable(mismatch.name)}, "
                f"which is not llama.cpp's {tensor.type_name}"
            )
    return reasons


def refusal_message(refused: Mapping[str, str], source: str) -> str:
    """Name each refused tensor with its reason, and say how to leave them out."""
    lines = [f"{printable(name)} in {source} {why}." for name, why in list(refused.items())[:_LISTED]]
    if rest := list(refused)[_LISTED:]:
        lines.append(f"Also refused: {some(rest, len(rest))}.")
    if len(refused) == 1:
        return f"{lines[0]}\nIt is not extracted. Leave it out with exclude={some(refused)}."
    return "\n".join([*lines, f"These {len(refused):,} are not extracted. Leave them out with exclude."])


def _reason(tensor: GgufTensor, confirmed: set[int]) -> str | None:
    if tensor.type is None:
        return f"has ggml type {tensor.type_id}, which prep does not know"
    if tensor.big_endian and tensor.type.block_values > 1:
        return (
            f"is big-endian {tensor.type.name}. Tools disagree on which bytes of a quantised block to swap, "
            "so it cannot be read with certainty"
        )
    if tensor.fits or tensor.type_id in FLOATS:
        return None
    last = tensor.start + tensor.gap == tensor.file.size
    if last and tensor.type_id <= LAST_SHARED_ID and tensor.type_id in confirmed:
        return None  # llama.cpp too ignores bytes after the last tensor
    fork = f"a fork of llama.cpp may use type id {tensor.type_id} for another format"
    if not tensor.has_whole_blocks:
        return f"has rows that are not a whole number of {tensor.type.name} blocks: {fork}"
    cause = "the file may be cut off, or " if last and tensor.gap < tensor.bytes else ""
    return (
        f"takes {tensor.gap:,} bytes, where {tensor.size:,} values of {tensor.type.name} "
        f"take {tensor.bytes:,}: {cause}{fork}"
    )


def _may_share_layout(one: GgufTensor, other: GgufTensor) -> bool:
    """Tell whether one number of bytes per value explains both gaps, whatever their padding."""
    return all((a.gap - a.alignment) * b.size < b.gap * a.size for a, b in ((one, other), (other, one)))


_OF_ACTIVATIONS = {"input_scale", "k_scale", "v_scale"}


class WeightScales(NamedTuple):
    tensors: dict[str, GgufTensor]
    """For a weight, its sibling `.scale`: one value, or one for each matrix of a stack of experts."""
    unclear: dict[str, str]
    """For a weight whose true values prep cannot tell, the reason, as the rest of a sentence."""


def find_scales(model: GgufModel) -> WeightScales:
    """Find what llama.cpp multiplies into a stored weight at run time, as for NVFP4, FP8 and BitNet models."""
    siblings = defaultdict(list)
    for tensor in model.tensors:
        stem, _, suffix = tensor.name.rpartition(".")
        if "scale" in suffix and suffix not in _OF_ACTIVATIONS:
            siblings[stem.removesuffix(".weight")].append(tensor)
    found = WeightScales({}, {})
    for weight in model.tensors:
        if _is_rotated(weight, model):
            found.unclear[weight.name] = "is stored with a Hadamard rotation, which prep does not undo"
        elif scales := siblings.get(weight.name.removesuffix(".weight")):
            scale, dimensions = scales[0], weight.dimensions
            # Gemma 4's router has a trained vector of this name, which scales its input.
            if scale.name.endswith("ffn_gate_inp.scale") and scale.dimensions == dimensions[:1]:
                continue
            fits = scale.size == 1 or (
                len(dimensions) == 3 and scale.dimensions[0] == scale.size == dimensions[2]
            )
            if (
                fits
                and len(scales) == 1
                and scale.name.endswith(".scale")
                and scale.name not in model.refused
            ):
                found.tensors[weight.name] = scale
            else:
                shape = list(scales[-1].dimensions[::-1])
                found.unclear[weight.name] = (
                    f"has the scale {printable(scales[-1].name)} ({scales[-1].type_name} {shape}), "
                    "which llama.cpp does not apply to it"
                )
    return found


def _is_rotated(weight: GgufTensor, model: GgufModel) -> bool:
    if "prism.hadamard.version" not in model.metadata:
        return False
    lists = [model.metadata.get(f"prism.hadamard.{key}weight_names", []) for key in ("", "inverse_")]
    # Of a long list only the length is read, so any matrix may be on it.
    return any(
        weight.name in each if isinstance(each, list) else len(weight.dimensions) > 1 for each in lists
    )


_LONGEST_STEM = 200
_DEVICES = {
    "con",
    "prn",
    "aux",
    "nul",
    *(f"{port}{number}" for port in ("com", "lpt") for number in range(10)),
}
"""Windows treats these names as devices, whatever their suffix."""


def select(
    tensors: Sequence[GgufTensor], patterns: Sequence[str], exclude: Sequence[str], source: str
) -> list[GgufTensor]:
    """Return the tensors that match `patterns` and not `exclude`. Raise if a pattern matches nothing."""
    names = [tensor.name for tensor in tensors]
    if not tensors:
        raise InputError(f"{source} holds no tensors.")
    if not patterns:
        raise SettingsError(
            f"Say which tensors, as in patterns=attn_q,ffn_up or tensors=all.\n{_example_names(names)}"
        )
    for pattern in patterns:
        if not any(matches([pattern], name) for name in names):
            hint = printable(nearest(pattern, names[:2000]))
            raise SettingsError(
                f"The pattern {printable(pattern)} matches no tensor.{hint}\n{_example_names(names)}"
            )
    for pattern in exclude:
        if not any(matches([pattern], name) for name in names):
            raise SettingsError(f"exclude={printable(pattern)} matches no tensor.\n{_example_names(names)}")
    chosen = [each for each in tensors if matches(patterns, each.name) and not matches(exclude, each.name)]
    if not chosen:
        raise SettingsError("exclude leaves none of the tensors that the patterns match.")
    return chosen


def file_names(tensors: Sequence[GgufTensor], suffix: str) -> dict[str, str]:
    """Map each tensor to a safe, unique file name. Pass all tensors, so that extracting more renames nothing."""
    stems = {
        tensor.name: re.sub(r"[^A-Za-z0-9_+-]", "_", tensor.name)[:_LONGEST_STEM] or "_" for tensor in tensors
    }
    names_by_tensor, taken = {}, set(_DEVICES)
    # Names in which only dots are replaced get priority, since users' tests hard-code those file names.
    for name in sorted(stems, key=lambda name: stems[name] != name.replace(".", "_")):
        stem = stems[name]
        while stem.lower() in taken:  # some file systems ignore case
            stem = f"{stems[name]}-{hashlib.sha256((stem + name).encode()).hexdigest()[:8]}"
        taken.add(stem.lower())
        names_by_tensor[name] = stem + suffix
    return names_by_tensor


def _example_names(names: Sequence[str]) -> str:
    """List one name per kind of tensor, since the blocks repeat."""
    kinds: dict[str, str] = {}
    for name in names:
        kinds.setdefault(re.sub(r"[0-9]+(?=\.)", "", name), name)
    return f"Among its {len(names):,} tensors: {some(kinds.values(), 30)}."
