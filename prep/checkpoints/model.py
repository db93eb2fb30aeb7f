"""A whole model: one checkpoint, or a pipeline with a checkpoint in each component's folder."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prep.checkpoints.checkpoint import Checkpoint, checkpoint_sets, locate, read_checkpoint
from prep.checkpoints.companions import PIPELINE_INDEX, Companions, find_companions, module_folders
from prep.checkpoints.file_names import STANDARD_STEMS
from prep.checkpoints.folders import Blob, Folder, read_json, rewritten
from prep.checkpoints.origin import EVERYTHING, Selection
from prep.checkpoints.readers.names import torch_sets
from prep.checkpoints.readers.states import TOP
from prep.core.errors import InputError
from prep.core.names import printable, some
from prep.stores.files import Input


@dataclass(frozen=True)
class Model:
    shown: str
    checkpoints: list[Checkpoint]
    companions: Companions
    """Empty unless a folder was named."""
    home: str | None
    """Its folder, if that is on this machine."""

    @property
    def is_pipeline(self) -> bool:
        return bool(self.checkpoints[0].component)

    @property
    def only(self) -> Checkpoint:
        if self.is_pipeline:
            components = dict.fromkeys(each.component for each in self.checkpoints)
            raise InputError(
                f"{self.shown} is a pipeline of several models ({some(components)}), and this takes one. "
                "Name a component's folder."
            )
        return self.checkpoints[0]

    def with_only(self, checkpoint: Checkpoint) -> "Model":
        return replace(self, checkpoints=[checkpoint])

    def with_files(self, files: dict[str, Blob]) -> "Model":
        return replace(self, companions=replace(self.companions, files=files))

    def with_config(self, config: Mapping[str, Any], number: int = 0) -> "Model":
        """Return the model as if one of its checkpoints had another config.json."""
        checkpoints, checkpoint = list(self.checkpoints), self.checkpoints[number]
        if (old := checkpoint.config) is None or config == checkpoint.read_config():
            return self
        new, path = rewritten(old, config), checkpoint.path_of("config.json")
        checkpoints[number] = replace(checkpoint.with_tensors(checkpoint.tensors), new_config=new)
        files = {each: new if each == path else blob for each, blob in self.companions.files.items()}
        return replace(self, checkpoints=checkpoints).with_files(files)

    def inputs(self) -> list[Input]:
        return list(dict.fromkeys(entry for each in self.checkpoints for entry in each.inputs()))

    def lies_in(self, folder: Path) -> bool:
        return self.home is not None and os.path.realpath(self.home) == os.path.realpath(folder)


def open_model(
    location: str,
    pins: Mapping[str, str] | None = None,
    *,
    one_variant: bool = False,
    beside: bool = False,
    selection: Selection = EVERYTHING,
) -> Model:
    """Read the headers of a file, a set of shards, a model folder, a pipeline or a hub repository.

    `one_variant` takes one checkpoint from each component, where a pipeline also has `fp16` files or the like.
    `beside` takes the companions of a file's folder too, if that has a config.
    """
    folder, name = locate(location, pins or {})
    checkpoints = [] if name else _components(folder, one_variant, checkpoint_sets, selection)
    if not (name or checkpoints or checkpoint_sets(folder)):
        checkpoints = _components(folder, one_variant, lambda each: torch_sets(each.names), selection)
    checkpoints = checkpoints or [read_checkpoint(folder, name, selection=selection)]
    written = {each.path_of(file) for each in checkpoints for file in each.files}
    whole = name is None or (beside and "config.json" in folder.names)
    return Model(
        location,
        checkpoints,
        find_companions(folder, written) if whole else Companions(),
        home_of(folder),
    )


def unused_selection(sources: Sequence[Checkpoint], selection: Selection) -> str | None:
    """Describe a `state` or a `strip` that applied to none of these checkpoints."""
    shown, names = some(each.shown for each in sources), some((each.name for each in sources[0].tensors), 3)
    if selection.state not in (None, TOP) and not any(each.origin.state for each in sources):
        return f"state: {shown} is one flat dict of tensors, so there is nothing to choose. It has {names}."
    if selection.strip and not any(each.origin.stripped for each in sources):
        return f"strip: no tensor of {shown} starts with {printable(selection.strip)}. It has {names}."
    return None


def home_of(folder: Folder) -> str | None:
    return folder.shown if os.path.isabs(folder.shown) else None


def _components(
    root: Folder, one_variant: bool, sets_of: Callable[[Folder], dict[str, str]], selection: Selection
) -> list[Checkpoint]:
    if PIPELINE_INDEX not in root.names and sets_of(root):
        return []
    found = []
    for component in module_folders(root):
        folder = root.subfolder(component)
        if PIPELINE_INDEX not in root.names and not _is_transformer(folder):
            continue  # sentence-transformers' own modules read no shards or variants, so they are copied
        sets = sets_of(folder)
        stems = sorted(sets, key=lambda stem: (stem not in STANDARD_STEMS, "ema" in stem, stem))
        found += [
            read_checkpoint(folder, sets[stem], component, selection)
            for stem in stems[: 1 if one_variant else None]
        ]
    return found


def _is_transformer(folder: Folder) -> bool:
    config = folder.blob("config.json")
    return config is not None and "model_type" in read_json(config)
