"""Opens a checkpoint from a file, an index, one shard, a model folder, a DCP folder, a URL or a hub id."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from prep.checkpoints.folders import Blob, Folder, HubFolder, StoreFolder, read_json, required_blob
from prep.checkpoints.header import Metadata, Tensor, joined, narrowed, read_header
from prep.checkpoints.names import (
    DCP_METADATA,
    SHARD,
    STANDARD_STEMS,
    SUFFIX,
    TORCH_SUFFIXES,
    is_dcp_file,
    is_index,
    is_torch_index,
    lacking_prefix,
    shard_names,
    stem_of,
    stripper,
    torch_sets,
    torch_shards,
    torch_stem,
)
from prep.checkpoints.readers.archives import is_archive, open_archive
from prep.checkpoints.readers.dcp import Dcp
from prep.checkpoints.readers.states import (
    DCP_PLACES,
    TOP,
    RankPart,
    State,
    choose_state,
    find_part,
    other_ranks,
)
from prep.checkpoints.readers.torch_files import entries_of
from prep.core.errors import InputError, InputUnavailable, SettingsError, not_found
from prep.core.untrusted import natural_key, printable, some, stays_inside
from prep.engine.lineage import by_hash
from prep.engine.manifest import can_be_path
from prep.stores.files import Input, RemoteFile, is_http
from prep.stores.store import open_store, split

SAFETENSORS, TORCH, DCP = "safetensors", "torch", "dcp"


@dataclass(frozen=True)
class StateChoice:
    state: str | None = None
    strip: str | None = None


EVERYTHING = StateChoice()


@dataclass(frozen=True)
class CheckpointOrigin:
    format: str = SAFETENSORS
    state: str | None = None
    """The dict that was read, unless it is the outermost one."""
    left_out: tuple[str, ...] = ()
    """The entries that were not read."""
    part: RankPart | None = None
    """Set if this is only one rank's share of a checkpoint."""
    stripped: bool = False
    """Whether `strip` changed a name."""
    outside: tuple[str, ...] = ()
    """The tensors that lacked its prefix."""
    has_base_model: bool = False
    repairs: tuple[str, ...] = ()
    """What was changed so that the weights and the config fit each other."""

    @property
    def is_state_dict(self) -> bool:
        """Whether a trainer wrote it, so that tied weights may be there under both names."""
        return self.format != SAFETENSORS or self.has_base_model

    @classmethod
    def of(cls, format: str, states: Sequence[State], part: RankPart | None = None) -> "CheckpointOrigin":
        left_out = tuple(dict.fromkeys(name for state in states for name in state.left_out))
        return cls(format, None if states[0].name == TOP else states[0].name, left_out, part)


log = logging.getLogger(__name__)

_MOST_SHARDS = 99_999
_WEIGHT_FILES = tuple(f"*{suffix}" for suffix in (SUFFIX, *TORCH_SUFFIXES))
_TORCH_METADATA = {"format": "pt"}
"""What transformers looks for in a header."""


@dataclass(frozen=True)
class Checkpoint:
    shown: str
    stem: str
    tensors: list[Tensor] = field(repr=False)
    """In the natural order of their names."""
    metadata: Metadata
    files: dict[str, Blob] = field(repr=False)
    """Its index, if it has one, and its files of tensors, by name."""
    index_metadata: dict[str, Any]
    folder: Folder = field(repr=False)
    whole_folder: bool
    """Whether its folder was named, rather than one of its files."""
    component: str = ""
    """Its folder in a pipeline."""
    origin: CheckpointOrigin = field(default_factory=CheckpointOrigin)
    new_config: Blob | None = field(default=None, repr=False)
    """Takes the place of its folder's config.json."""

    def path_of(self, name: str) -> str:
        """Return the path, below the whole model's folder, of a file beside this checkpoint."""
        return f"{self.component}/{name}" if self.component else name

    @property
    def config(self) -> Blob | None:
        return self.new_config or self.folder.blob("config.json")

    def read_config(self) -> dict[str, Any]:
        return dict(read_json(blob)) if (blob := self.config) else {}

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Checkpoint":
        metadata = {key: value for key, value in self.index_metadata.items() if key != "total_parameters"}
        return replace(
            self, tensors=sorted(tensors, key=lambda t: natural_key(t.name)), index_metadata=metadata
        )

    def noting(self, repair: str) -> "Checkpoint":
        return replace(self, origin=replace(self.origin, repairs=(*self.origin.repairs, repair)))

    def inputs(self, *more: Blob | None) -> list[Input]:
        return by_hash(dict.fromkeys(blob.input for blob in (*self.files.values(), *more) if blob))


def open_checkpoint(location: str) -> Checkpoint:
    return read_checkpoint(*locate(location, {}))


def locate(
    location: str, pins: Mapping[str, str], needed: Sequence[str] = _WEIGHT_FILES
) -> tuple[Folder, str | None]:
    """Return the folder, and the file if one is named. Links are not resolved: shards lie beside the link.

    Offline, a cached hub model serves if it has a file that matches a glob of `needed`.
    """
    if "://" not in location and not os.path.isabs(location):
        return HubFolder(location, pins, needed), None
    store = open_store(location)
    if file := store.stat():
        if isinstance(file, RemoteFile) and not file.ranges:
            raise InputError(f"The server of {store} cannot send ranges of a file. Download it first.")
        parent, name = split(store.path or location)
        name = name.partition("?")[0] if is_http(location) else name
        return StoreFolder(parent, {name: file}), name
    if store.path and not store.path.is_dir():
        raise not_found(store.path)
    folder = StoreFolder(store.path or store)
    if not (store.path or folder.names or folder.subfolders):
        hint = " A web server lists no folders, so name one file." * is_http(location)
        raise InputUnavailable(f"There is nothing at {store}.{hint}")
    return folder, None


def read_checkpoint(
    folder: Folder, name: str | None, component: str = "", selection: StateChoice = EVERYTHING
) -> Checkpoint:
    """Read the headers of the checkpoint that a file belongs to, or of the folder's main one."""
    shown = f"{folder.shown}/{name}" if name else folder.shown
    whole, name = name is None or bool(component), name or _main_file(folder)
    found = (
        _read_dcp(folder, selection.state)
        if is_dcp_file(name)
        else _read_files(folder, name, selection.state)
    )
    found = replace(found, shown=shown, whole_folder=whole, component=component)
    return stripped(found, selection.strip) if selection.strip else found


def _read_dcp(folder: Folder, state: str | None) -> Checkpoint:
    dcp = Dcp(folder)
    chosen = choose_state(dcp.entries, state, folder.shown)
    tensors, origin = _tensors({DCP_METADATA: chosen.tensors}, {}, None), CheckpointOrigin.of(DCP, [chosen])
    return Checkpoint(
        folder.shown, "model", tensors, dict(_TORCH_METADATA), dcp.files, {}, folder, True, origin=origin
    )


def _read_files(folder: Folder, name: str, state: str | None) -> Checkpoint:
    """Read a file of safetensors or of torch.save, with the rest of its set if it is a shard or an index."""
    if "-of-" in name:
        indexes = (
            each
            for each in folder.names
            if (is_index(each) and stem_of(each) == stem_of(name))
            or (is_torch_index(each) and torch_stem(each) == torch_stem(name))
        )
        name = next((n for n in indexes if name in read_index(required_blob(folder, n))[0].values()), name)
    index = required_blob(folder, name) if name.endswith(".json") else None
    weight_map, index_metadata = read_index(index) if index else ({}, {})
    names = sorted(set(weight_map.values()), key=natural_key) if index else _set_of(name)
    # A shard's name may claim a huge number of shards, so look in the listing before asking the disk.
    possible = set(names if index or len(names) == 1 else folder.names)
    if missing := [each for each in names if each not in possible or folder.blob(each) is None]:
        raise InputUnavailable(
            f"A shard of {folder.shown}/{name} is missing: {some(missing)}. Download it again."
        )
    if index and (unlisted := set(_set_of(names[0])).intersection(folder.names) - set(names)):
        raise _disagrees(index, f"it lists no tensor of {some(sorted(unlisted))}")
    blobs = {each: required_blob(folder, each) for each in names}
    headers, states = dict[str, tuple[Metadata, list[Tensor]]](), []
    for each, blob in blobs.items():
        if is_torch_file(each, blob):
            states.append(choose_state(entries_of(open_archive(blob)), state, blob.shown))
            headers[each] = _TORCH_METADATA, states[-1].tensors
        else:
            headers[each] = read_header(blob)
    part = find_part(folder, name, list(headers.values()))
    return Checkpoint(
        shown=folder.shown,
        stem=torch_stem(name) if states else stem_of(name),
        tensors=_tensors({each: header[1] for each, header in headers.items()}, weight_map, index),
        metadata=joined([{k: v for k, v in each.items() if k != DCP_PLACES} for each, _ in headers.values()]),
        files=({name: index} if index else {}) | blobs,
        index_metadata=index_metadata,
        folder=folder,
        whole_folder=False,
        origin=CheckpointOrigin.of(TORCH, states, part)
        if states
        else CheckpointOrigin(SAFETENSORS, part=part),
    )


def is_torch_file(name: str, blob: Blob) -> bool:
    """Tell a file of torch.save by its first bytes. One under a safetensors name is refused as that format."""
    return not name.endswith(SUFFIX) and is_archive(blob.peek(0, 64))


def stripped(checkpoint: Checkpoint, strip: str) -> Checkpoint:
    """Remove a prefix from the names that have it."""
    rename, found = stripper(strip), dict[str, Tensor]()
    for tensor in checkpoint.tensors:
        name = rename(tensor.name)
        if name in found or name == "__metadata__" or (name != tensor.name and name[:1] in ("", ".")):
            why = "which is taken" if name in found else "which is no name. A prefix usually ends with a dot"
            raise SettingsError(printable(f"strip={strip} would turn {tensor.name} into '{name}', {why}."))
        found[name] = replace(tensor, name=name)
    if all(tensor.name in found for tensor in checkpoint.tensors):
        return checkpoint
    outside = lacking_prefix([tensor.name for tensor in checkpoint.tensors], strip)
    return replace(
        checkpoint,
        tensors=[found[name] for name in sorted(found, key=natural_key)],
        metadata=narrowed(checkpoint.metadata, checkpoint.tensors, rename),
        origin=replace(checkpoint.origin, stripped=True, outside=(*checkpoint.origin.outside, *outside)),
    )


def read_index(blob: Blob) -> tuple[dict[str, str], dict[str, Any]]:
    body = read_json(blob)
    weight_map, metadata = body.get("weight_map"), body.get("metadata")
    if not (
        isinstance(weight_map, dict) and weight_map and all(isinstance(n, str) for n in weight_map.values())
    ):
        raise InputError(f"{blob.shown} is no index of shards: it has no weight_map from tensors to files.")
    for name in set(weight_map.values()):
        if not stays_inside(name):
            raise InputError(
                f"{blob.shown} names {printable(name)}, outside its folder. Give it bare file names."
            )
        if not can_be_path(name):
            raise InputError(f"{blob.shown} names {printable(name[:100])}, which no file can be called.")
    return weight_map, metadata if isinstance(metadata, dict) else {}


def _set_of(name: str) -> list[str]:
    if not (shard := SHARD.fullmatch(name)):
        return torch_shards(name)
    if int(shard[3]) > _MOST_SHARDS:
        raise InputError(
            f"{printable(name)} is one of more than {_MOST_SHARDS:,} shards, by its name. Rename it."
        )
    return sorted({name, *shard_names(shard[1], int(shard[3]))})


def checkpoint_sets(folder: Folder) -> dict[str, str]:
    """Return the file that stands for each safetensors checkpoint in a folder, by stem."""
    visible = [name for name in folder.names if not name.startswith(".")]
    files, indexes = [name for name in visible if name.endswith(SUFFIX)], list(filter(is_index, visible))
    # Later entries win: a whole file over an index, and an index over a shard.
    sets = {stem_of(n): n for n in [*files, *indexes, *(n for n in files if "-of-" not in n)]}
    if len(sets) > 1 and len(indexes) == 1 and "model" not in sets:
        listed = set(read_index(required_blob(folder, indexes[0]))[0].values())
        sets = {stem: name for stem, name in sets.items() if name not in listed}
    return sets


def _main_file(folder: Folder) -> str:
    sets = checkpoint_sets(folder)
    if not sets and any(map(is_dcp_file, folder.names)):
        return DCP_METADATA
    sets = sets or torch_sets(folder.names)
    stems = [stem for stem in STANDARD_STEMS if stem in sets] or list(sets)
    if stems and (stems[0] in STANDARD_STEMS or len(stems) == 1):
        name = sets[stems[0]]
        if name.endswith(SUFFIX) and any(is_index(n) and stem_of(n) == stems[0] for n in folder.names):
            log.warning(
                "%s has both %s and an index. Like transformers, prep reads the former.", folder.shown, name
            )
        return name
    first = min(sets.values(), default="")
    if first.startswith("shard-00001-") or other_ranks(first, list(sets.values())):
        return first  # which is then found to be one rank's part
    if sets:
        raise InputError(
            f"{folder.shown} holds several checkpoints: {some(sets.values())}. Name one of them."
        )
    below = f" Its subfolders are {some(folder.subfolders)}." if folder.subfolders else ""
    raise InputUnavailable(
        f"{folder.shown} holds no safetensors file, torch.save file or DCP checkpoint.{below}"
    )


def _tensors(held: dict[str, list[Tensor]], weight_map: dict[str, str], index: Blob | None) -> list[Tensor]:
    found: dict[str, Tensor] = {}
    for file, tensors in held.items():
        for tensor in tensors:
            if tensor.name in found:
                raise InputError(
                    f"{printable(tensor.name)} is in both {found[tensor.name].source.shown} and {file}."
                )
            if index and weight_map.get(tensor.name) != file:
                said = (
                    f"puts it in {weight_map[tensor.name]}"
                    if tensor.name in weight_map
                    else "does not list it"
                )
                raise _disagrees(index, f"{file} holds {tensor.name}, but the index {said}")
            found[tensor.name] = tensor
    if index and (absent := [name for name in weight_map if name not in found]):
        raise _disagrees(index, f"no shard holds {some(absent)}")
    return [found[name] for name in sorted(found, key=natural_key)]


def _disagrees(index: Blob, how: str) -> InputError:
    return InputError(
        f"The index {index.shown} disagrees with its shards: {printable(how)}.\n"
        "They may be of different revisions. Download them again."
    )
