"""Finds the files of old extractions that do not hold their tensor's true values."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prep.core.errors import InputError
from prep.engine.lineage import Correction, may_be
from prep.engine.manifest import Manifest
from prep.ggml.header import LAST_SHARED_ID, TYPES
from prep.ggml.model import GgufModel, find_scales, open_model

_IDS = {kind.name: number for number, kind in TYPES.items()}


def wrote_refused_tensors(out: Path, names: Sequence[str]) -> bool:
    """Tell whether revision 1 left files of tensors that are now refused. The job must then run, to remove them."""
    return any((out / name).exists() for name in names)


def _misread_files(manifest: Manifest) -> Sequence[str] | None:
    infos = _infos(manifest)
    if not (model := _source(manifest)):
        return may_be(any(_IDS[info["type"]] > LAST_SHARED_ID for info in infos.values()))
    return [path for path, info in infos.items() if info["tensor"] in model.refused]


def _unscaled_files(manifest: Manifest) -> Sequence[str] | None:
    infos = _infos(manifest)
    if not (model := _source(manifest)):
        return may_be(any(len(info["shape"]) > 1 for info in infos.values()))
    scales = find_scales(model)
    return [path for path, info in infos.items() if any(info["tensor"] in each for each in scales)]


def _rounded_integers(manifest: Manifest) -> list[str]:
    integers = {path: info for path, info in _infos(manifest).items() if info["type"] in ("I32", "I64")}
    return [path for path, info in integers.items() if max(info["max"] or 0, -(info["min"] or 0)) >= 2**24]


def _infos(manifest: Manifest) -> dict[str, dict[str, Any]]:
    return {entry.path: entry.info for entry in manifest.files if entry.info}


def _source(manifest: Manifest) -> GgufModel | None:
    """Open the model that an extraction was made from, or return None if it is gone or has changed."""
    for place in dict.fromkeys([location := manifest.settings["input"], manifest.moved(location)]):
        try:
            model = open_model(place, manifest.pins)
        except InputError:
            continue
        if [entry.bytes for entry in model.inputs] == [entry.bytes for entry in manifest.inputs]:
            return model
    return None


CORRECTIONS = (
    Correction(
        2,
        "a tensor in a fork's format was decoded as llama.cpp's type of the same id",
        _misread_files,
    ),
    Correction(3, "the scale that llama.cpp multiplies into a tensor was not applied", _unscaled_files),
    Correction(3, "integers were rounded to float32", _rounded_integers),
)
