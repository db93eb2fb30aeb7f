"""Works out what a path holds (an artifact, a known file, a model folder or a tree) and describes it."""

import contextlib
import logging
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from prep.chat.trainers import STATE
from prep.checkpoints.checkpoint import DCP, EVERYTHING, SAFETENSORS, TORCH, StateChoice
from prep.core.errors import InputError, PrepError
from prep.core.names import printable
from prep.core.signatures import identify_file
from prep.engine.lineage import owner_of, walk
from prep.engine.manifest import SUFFIX, Manifest
from prep.inference.folder import row_of
from prep.inspection import artifact, gguf, sft, states, weights
from prep.inspection.kinds import KINDS, kind_of
from prep.inspection.paths import existing_path
from prep.inspection.tokens import DecodeOptions
from prep.inspection.unfinished import unfinished_work
from prep.stores.files import read_head
from prep.tokens.formats import FORMATS

log = logging.getLogger(__name__)

_SHARD_OF_INDEX = {
    each.suffix: Path(spec.shard).suffix for spec in FORMATS.values() for each in spec.companions
}


def describe(
    location: str | None, decoding: DecodeOptions, selection: StateChoice = EVERYTHING
) -> dict[str, Any]:
    """Describe a file or a folder as data that is valid JSON. Nothing is written."""
    path = existing_path(location)
    try:
        description = (_describe_folder if path.is_dir() else _describe_file)(path, decoding, selection)
    except OSError as error:
        raise InputError(printable(f"Cannot read {error.filename or path}: {error.strerror}.")) from None
    return {"path": str(path)} | {name: _strict_json(value) for name, value in description.items()}


def _strict_json(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with strings."""
    if isinstance(value, dict):
        return {name: _strict_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict_json, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _describe_artifact(manifest: Manifest) -> dict[str, Any]:
    with artifact.reading_manifest(manifest):
        return artifact.describe(manifest) | (sft.describe(manifest) if manifest.task == "sft" else {})


def _describe_file(path: Path, decoding: DecodeOptions, selection: StateChoice) -> dict[str, Any]:
    if path.name.endswith(SUFFIX):
        return _describe_artifact(Manifest.read(path))
    for ending, shard in _SHARD_OF_INDEX.items():
        if path.name.endswith(ending) and path.with_name(path.name.removesuffix(ending) + shard).is_file():
            return _describe_file(path.with_name(path.name.removesuffix(ending) + shard), decoding, selection)
    kind, owner = kind_of(path, named=True), owner_of(path)
    if owner and "tokens" in (owner[1].info or {}) and "tokenizer" in owner[0].stats:
        with artifact.reading_manifest(owner[0]):
            kind, decoding = KINDS[owner[0].stats["format"]], DecodeOptions.of(owner[0])
    # The token_freq.pt of samples is no checkpoint, and the .npy files of sft are no token files.
    if owner and (owner[0].task == "sft" or (kind and kind.name == TORCH)):
        return _describe_artifact(owner[0])
    if kind and kind.name in (SAFETENSORS, "index", TORCH, DCP):
        description = weights.describe(path, selection)
    elif kind and kind.describe:
        description = kind.describe(path, decoding)
    elif owner:
        return _describe_artifact(owner[0])
    else:
        what = identify_file(read_head(path)) or "not a kind of file that prep knows"
        raise InputError(
            f"{printable(str(path))} is {what}.\n"
            "inspect reads artifacts, checkpoints, GGUF, f32bin, npy, token files, samples and hidden states."
        )
    return description | {"artifact": _describe_artifact(owner[0])} if owner else description


def _describe_folder(root: Path, decoding: DecodeOptions, selection: StateChoice) -> dict[str, Any]:
    rows, other_files, manifests = _scan_tree(root)
    own = [manifest for manifest in manifests if manifest.folder == root]
    if len(own) == 1:
        description = _describe_artifact(own[0])
        if own[0].task == "samples" and description["state"] == "finished":
            description |= _decoded_samples(root, decoding, own[0])
        if states.requested_rows(root) is not None:
            description["missing_rows"] = states.missing_rows(root, states.rows_in(root))
        return description | {"artifacts": rows if len(rows) > 1 else []}
    names = [] if own else os.listdir(root)
    if names and (owner := owner_of(root / min(names))) and owner[0].task == "sft":  # its train/ or val/
        return _describe_artifact(owner[0])
    kinds = {file["kind"] for file in other_files if Path(file["path"]).parent == root and not own}
    others = {"artifacts": rows} if rows else {}
    if STATE in names:
        from prep.inspection import samples

        if samples.holds_samples(root):
            return samples.describe(root, decoding) | others
    if states.requested_rows(root) is not None or any(row_of(name) is not None for name in names):
        return states.describe(root) | others
    notes = []
    trained = {TORCH, DCP} if SAFETENSORS not in kinds else set()
    for family in {SAFETENSORS}, {"gguf"}, trained:
        try:
            if family & kinds:
                return (
                    gguf.describe(root) if "gguf" in family else weights.describe(root, selection)
                ) | others
        except InputError as error:  # several models, or a broken one: they are listed instead
            notes.append(str(error))
    return {"kind": "tree", "artifacts": rows, "other_files": other_files, "notes": notes}


def _decoded_samples(root: Path, decoding: DecodeOptions, manifest: Manifest) -> dict[str, Any]:
    from prep.inspection import samples

    try:
        named = replace(decoding, tokenizer=decoding.tokenizer or manifest.settings.get("model"))
        return {"samples": samples.describe(root, named)["samples"]}
    except PrepError as error:
        log.warning("The samples are not decoded: %s", error)
        return {}


def _scan_tree(root: Path) -> tuple[list[dict[str, Any]], list[dict[str, Any]], list[Manifest]]:
    """Return a row per artifact or unfinished job, the known files outside any artifact, and the manifests."""
    rows, other_files, manifests, listed = [], [], [], set()
    for folder, names in walk(root, lambda error: log.warning("Cannot read %s.", error.filename)):
        for name in (name for name in names if name.endswith(SUFFIX)):
            try:
                manifests.append(manifest := Manifest.read(folder / name))
                rows.append(artifact.summary(manifest))
                listed |= {os.path.join(folder, entry.path) for entry in manifest.files}
            except (InputError, OSError):
                unknown = {"task": None, "state": "damaged", "bytes": None}
                rows.append({"folder": str(folder), "name": name.removesuffix(SUFFIX)} | unknown)
        rows += unfinished_work(folder)
        for path in (folder / name for name in names if os.path.join(folder, name) not in listed):
            with contextlib.suppress(OSError):
                if kind := kind_of(path):
                    other_files.append({"path": str(path), "kind": kind.name, "bytes": path.stat().st_size})
    return rows, other_files, manifests
