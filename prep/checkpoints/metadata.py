"""Header metadata as tensors move between files. One key lists layers, and must move with them."""

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from prep.checkpoints.header import Metadata, Spec
from prep.core.errors import InputError
from prep.core.names import some
from prep.core.nesting import check_nesting

log = logging.getLogger(__name__)

LAYERS = "_quantization_metadata"


def listed_layers(metadata: Metadata) -> dict[str, Any]:
    return dict(_parsed(metadata).get("layers", {}))


def renamed(metadata: Metadata, rename: Callable[[str], str | None]) -> Metadata:
    """With its layers renamed, less those for which `rename` gives None."""
    before = listed_layers(metadata)
    after = {new: entry for name, entry in before.items() if (new := rename(name)) is not None}
    if after == before:
        return metadata
    rest = {name: value for name, value in metadata.items() if name != LAYERS}
    return rest | {LAYERS: json.dumps(_parsed(metadata) | {"layers": after})} if after else rest


def narrowed(metadata: Metadata, tensors: Iterable[Spec]) -> Metadata:
    """For a file that holds these tensors alone."""
    if LAYERS not in metadata:
        return metadata
    layers = {tensor.name.removesuffix(".weight") for tensor in tensors}
    return renamed(metadata, lambda name: name if name in layers else None)


def joined(parts: Sequence[Metadata]) -> Metadata:
    """Where two give one key different values, the first stands."""
    found: Metadata = {}
    for part in reversed(parts):
        found |= part
    if clashes := {name for part in parts for name in part if name != LAYERS and part[name] != found[name]}:
        log.warning("The files disagree on the metadata %s; the first one's is kept.", some(sorted(clashes)))
    if len({part[LAYERS] for part in parts if LAYERS in part}) > 1:
        layers = {name: entry for part in parts for name, entry in listed_layers(part).items()}
        found[LAYERS] = json.dumps(_parsed(found) | {"layers": layers})
    return found


def _parsed(metadata: Metadata) -> dict[str, Any]:
    try:
        body = json.loads(metadata.get(LAYERS, "{}"))
        check_nesting(body)
        if isinstance(body, dict) and isinstance(body.get("layers", {}), dict):
            return body
    except (ValueError, RecursionError):
        pass
    raise InputError(f"The metadata {LAYERS} is not the JSON table of layers that it should be.")
