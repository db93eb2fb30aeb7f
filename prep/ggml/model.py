"""Opens a GGUF model: one file or a split set, local or remote."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prep.core.errors import InputError, InputUnavailable, not_found
from prep.core.names import natural_key, some
from prep.ggml.header import File, Header, Tensor, read_header
from prep.ggml.refusals import find_refusals
from prep.stores.files import Input, LocalFile
from prep.stores.hub import resolve_hub_url

_PART = re.compile(r"(?P<stem>.*?)-[0-9]{5}-of-(?P<count>[0-9]{5})(?P<rest>\.gguf(?:[?#].*)?)", re.I)


@dataclass(frozen=True)
class Model:
    metadata: dict[str, Any]
    tensors: list[Tensor]
    inputs: list[Input]
    refused: dict[str, str]
    """Why each tensor that cannot be decoded is refused, by name."""

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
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


def open_model(location: str, pins: Mapping[str, str] | None = None) -> Model:
    """Read the headers of a model, given any one of its parts or a folder with one model."""
    inputs, pins = [], dict(pins or {})
    if location.startswith("hf://"):
        inputs.append(repository := resolve_hub_url(location, pins))
        pins[repository.path] = str(repository.version)  # so that all parts come from one commit
    location = _only_model_in(Path(location)) if os.path.isdir(location) else location
    given = read_header(_find(location, pins))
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
    return Model(
        metadata, tensors, inputs or [header.file.input for header in headers], find_refusals(tensors)
    )


def _all_parts(location: str, given: Header, pins: Mapping[str, str]) -> list[Header]:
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
    if "://" in location:
        from prep.engine.lineage import find

        if len(files := find(location, pins)) != 1:
            files = [file for file in files if file.url.lower().endswith(".gguf")]
        if len(files) != 1:
            names = some((file.url.rpartition("/")[2] for file in files), 20) or "none"
            raise InputError(f"{location} must name one GGUF file. It has {names}.")
        return files[0]
    if not os.path.isfile(location):
        raise not_found(location, suggest=not _PART.fullmatch(location))
    return LocalFile(Input.of_file(location))


def _only_model_in(folder: Path) -> str:
    names = sorted(
        (path.name for path in folder.glob("*.gguf") if not path.name.startswith(".")), key=natural_key
    )
    if len({part["stem"] if (part := _PART.fullmatch(name)) else name for name in names}) != 1:
        raise InputError(f"{folder} is a folder. Name one GGUF file; it has {some(names, 20) or 'none'}.")
    return str(folder / names[0])
