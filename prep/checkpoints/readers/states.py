"""Finds the dict of weights among all that a trainer saves, and recognises a file that holds only one rank's part."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from prep.checkpoints.folders import Folder, StoreFolder
from prep.checkpoints.header import Metadata, Tensor
from prep.checkpoints.names import SHARD
from prep.core.errors import InputError, SettingsError, nearest
from prep.core.quantities import count_of
from prep.core.untrusted import printable, some
from prep.stores.store import open_store, split

Path = tuple[str, ...]

TOP = "."
"""The value of `state` for the outermost dict."""

_WEIGHTS = re.compile(
    r"(?i)(model|module|net|network|weights|params|state_dict|model_(state|weights)(_dict)?)"
)
_AVERAGED = re.compile(r"(?i)(.*_)?(ema|swa|averaged)(_.*)?")
_TRAINING = re.compile(
    r"(?i)(\w*_)?(opt|optim|optimi[sz]ers?|schedulers?|scaler|rng|random_states?|data_?loaders?|callbacks|loops"
    r"|hyper_parameters|hparams|args|config|cfg|metrics|train(er)?_state)(_?\d+|_[gd])?(_states?(_dicts?)?)?"
)
_PARAMETER = re.compile(r".*\..*|.*(weight|bias)")


class EntryKind(Enum):
    TENSOR = auto()
    SCALAR = auto()
    """A tensor with one value, which is no sign of weights: it may be a loss or a step."""
    MODULE = auto()
    """A whole pickled model."""
    OTHER = auto()


@dataclass(frozen=True, slots=True)
class Entry:
    """One value of a checkpoint, and the keys that lead to it."""

    path: Path
    role: EntryKind
    load: Callable[[str], Tensor] | None = None
    """Returns the tensor under a given name, or raises if it cannot be read. None if it holds no weights."""


@dataclass(frozen=True)
class State:
    """The tensors of one dict, and what else the checkpoint holds."""

    name: str
    tensors: list[Tensor]
    left_out: list[str]


class NoSingleState(InputError):
    """A checkpoint has several dicts of weights, or none."""

    def __init__(self, message: str, counts: dict[str, int]) -> None:
        super().__init__(message)
        self.counts = counts
        """The number of tensors that each value of `state` would give."""


def choose_state(entries: Sequence[Entry], state: str | None, shown: str) -> State:
    """Return the dict that `state` names, or else the only one that holds weights.

    A file that is one flat dict has nothing to choose from, so `state` does not apply to it.
    """
    flat = all(len(entry.path) == 1 for entry in entries if entry.load)
    if flat or state == TOP:
        found: list[Path] = [()] if any(entry.load for entry in entries) else []
    else:
        path = _named(entries, state, shown) if state else ()
        found = candidates(_below(entries, path), path, named=bool(state))
        if state and len(found) > 1 and not any(_AVERAGED.fullmatch(each[-1]) for each in found):
            found = [path]  # its inner dicts are the parts of one model
    if len(found) != 1:
        raise _no_single_state(entries, found, shown)
    return state_at(entries, found[0], shown)


def state_at(entries: Sequence[Entry], path: Path, shown: str) -> State:
    """Load the tensors below a path. Those in inner dicts get dotted names."""
    skipped = _training_state(_groups(_below(entries, path), len(path)))
    tensors, left_out = dict[str, Tensor](), dict[str, None]()
    for entry in entries:
        inner = entry.path[len(path) :]
        if entry.path[: len(path)] != path or not inner:
            common = next(
                (n for n, (a, b) in enumerate(zip(entry.path, path, strict=False)) if a != b), len(path)
            )
            left_out[_dotted(entry.path[: common + 1])] = None
        elif len(inner) > 1 and inner[0] in skipped:
            left_out[_dotted((*path, inner[0]))] = None
        elif not entry.load:
            left_out[_dotted(entry.path)] = None
        elif (name := ".".join(inner)) in tensors or name == "__metadata__":
            raise InputError(f"Two entries of {shown} would both be called {printable(name)}.")
        else:
            tensors[name] = entry.load(name)
    return State(_dotted(path), list(tensors.values()), list(left_out))


def candidates(entries: Sequence[Entry], path: Path = (), named: bool = False) -> list[Path]:
    """List the dicts that may be the model's weights. `entries` are those below `path`."""
    groups = _groups(entries, len(path))
    skipped = _training_state(groups)
    inner = {key: group for key, group in groups.items() if key not in skipped and _weights(group)}
    known = set(filter(_WEIGHTS.fullmatch, inner))
    averaged = set(filter(_AVERAGED.fullmatch, inner))
    named = named or bool(path and (_WEIGHTS.fullmatch(path[-1]) or _AVERAGED.fullmatch(path[-1])))
    if named and not known and not averaged:
        return [path]
    usual = {entry.path[-1] for key in known for entry in _weights(inner[key])}

    def competes(group: Sequence[Entry]) -> bool:
        """Beside a dict called `model` or the like, a few tensors such as a loss curve are no second model."""
        return any(
            not known
            or each.role is EntryKind.MODULE
            or each.path[-1] in usual
            or _PARAMETER.fullmatch(each.path[-1])
            for each in _weights(group)
        )

    own = [e for e in entries if len(e.path) == len(path) + 1 and not _TRAINING.fullmatch(e.path[-1])]
    found = [path] if competes(own) else []
    for key, group in inner.items():
        if key in known or key in averaged or competes(group):
            found += candidates(group, (*path, key))
    return found


def _weights(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.role in (EntryKind.TENSOR, EntryKind.MODULE)]


def _below(entries: Sequence[Entry], path: Path) -> list[Entry]:
    return [entry for entry in entries if len(entry.path) > len(path) and entry.path[: len(path)] == path]


def _groups(entries: Sequence[Entry], depth: int) -> dict[str, list[Entry]]:
    """Sort the entries of inner dicts by their key at this depth."""
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        if len(entry.path) > depth + 1:
            groups.setdefault(entry.path[depth], []).append(entry)
    return groups


def _training_state(groups: dict[str, list[Entry]]) -> set[str]:
    """Return the keys of optimizers, schedulers and the like. An optimizer is also known by its moments."""
    moments = ("exp_avg", "exp_avg_sq", "momentum_buffer", "step")
    return {
        key
        for key, group in groups.items()
        if _TRAINING.fullmatch(key)
        or (
            any(e.path[-1] in moments[:3] for e in group)
            and all(e.path[-1] in moments for e in _weights(group))
        )
    }


def _dicts(entries: Sequence[Entry]) -> Iterator[Path]:
    """Yield the path of each dict that holds tensors, outer ones first."""
    paths = dict.fromkeys(entry.path[:-1] for entry in entries if entry.load)
    for depth in range(1, 1 + max(map(len, paths), default=0)):
        yield from dict.fromkeys(path[:depth] for path in paths if len(path) >= depth)


def _named(entries: Sequence[Entry], state: str, shown: str) -> Path:
    paths = {_dotted(path): path for path in _dicts(entries)}
    if state not in paths:
        raise SettingsError(
            f"state={printable(state)}: {shown} has no such dict of tensors. "
            f"It has {some(paths, 8)}.{nearest(state, list(paths)[:100])}"
        )
    return paths[state]


def _no_single_state(entries: Sequence[Entry], found: Sequence[Path], shown: str) -> NoSingleState:
    paths = (found or [path for path in _dicts(entries) if len(path) == 1])[:20]
    counts = {_dotted(path): sum(bool(each.load) for each in _below(entries, path)) for path in paths}
    listed = some((f"{name} ({count_of(count, 'tensor')})" for name, count in counts.items()), 8)
    if not counts:
        return NoSingleState(f"{shown} holds no tensors.", counts)
    problem = "has several dicts of weights" if found else "has no model weights, only"
    example = printable(next(iter(counts)))
    return NoSingleState(f"{shown} {problem}: {listed}.\nChoose one, as in state={example}.", counts)


def _dotted(path: Path) -> str:
    return ".".join(path) or TOP


DCP_PLACES = "DCP_SHARDING_INFO"
"""The metadata in which DCP's safetensors writer says where each tensor lies in the whole one."""

_RANK = re.compile(
    r"(?:(?<![a-z])(?:rank|shard|part|mp|tp|pp)[_-]?|^consolidated[._-]|^model(?=\d+-mp))(\d{1,9}(?:_\d{3})*)(?!\d)"
)
_NOT_ALONE = re.compile(
    r"(?<![a-z])(?:mp|tp|pp|ep)[_-]rank[_-]?0*[1-9]|^(?:consolidated\.|mp_rank_\d+_)0+[1-9]\d*(?:\.|$)|^layer_\d+-model_"
    r"|(?:world_size_|^model\d+-mp|rank[_-]?\d+[_-]of[_-])0*(?:[2-9]|1\d)"
)
"""Names that say by themselves that there are other ranks."""
_FLAT = re.compile(r"(.*\.)?_?flat_param(_\d+)?")
_JOIN = (
    "Join the parts with the trainer's own tool, or save with torch.distributed.checkpoint, which prep reads. "
    "If the file is whole, link to it under another name."
)


@dataclass(frozen=True)
class RankPart:
    problem: str
    others: tuple[str, ...] = ()
    """The other ranks' files, if they were found."""


def find_part(
    folder: Folder, name: str, headers: Sequence[tuple[Metadata, Sequence[Tensor]]]
) -> RankPart | None:
    """Describe why a checkpoint, named by its file or its index, is not whole."""
    shown = f"{folder.shown}/{printable(name)}"
    if any(DCP_PLACES in metadata for metadata, _ in headers) and not _saved_by_one_rank(name, headers):
        return RankPart(
            f"{shown} is one rank's part of a DCP checkpoint, and its header does not say how many ranks there were.\n"
            "Join the parts with torch's consolidate_safetensors_files, or save with enable_consolidation=True."
        )
    if flat := next(
        (
            t.name
            for _, tensors in headers
            for t in tensors
            if "flat_param" in t.name and _FLAT.fullmatch(t.name)
        ),
        None,
    ):
        return RankPart(
            f"{shown} holds {printable(flat)}, one rank's flattened weights.\nSave FSDP's full state dict."
        )
    others = [f"{folder.shown}/{each}" for each in other_ranks(name, folder.names)]
    parent, own = os.path.split(folder.shown)
    if isinstance(folder, StoreFolder) and "rank" in own and _RANK.search(own):  # as Megatron's mp_rank_00/
        above = open_store(split(folder.store.location)[0])
        paths = (f"{each}/{name}" for each in other_ranks(own, above.listdir()[1]))
        others += (f"{parent}/{path}" for path in paths if above.stat(path))
    if others:
        beside = some((os.path.relpath(each, folder.shown) for each in others), 2)
        return RankPart(
            f"{shown} lies beside {beside}, so it holds only one rank's part of the model.\n{_JOIN}",
            tuple(others),
        )
    if _NOT_ALONE.search(name) or (own.startswith("mp_rank_") and _NOT_ALONE.search(own)):
        return RankPart(f"{shown} holds only one rank's part of the model, by its name.\n{_JOIN}")
    return None


def has_rank(path: str) -> bool:
    """Tell whether a file's name, or its folder's, has the number of a rank."""
    folder, name = os.path.split(path)
    return bool(_RANK.search(name) or _NOT_ALONE.search(name) or "_rank_" in os.path.basename(folder))


def other_ranks(name: str, names: Sequence[str]) -> list[str]:
    """List the names that differ from this one only in the numbers of ranks.

    Ranks count from 0, unlike those in `lora_rank16` and `lora_rank32`.
    """
    if SHARD.fullmatch(name):
        return []
    pattern = _RANK.sub("#", name)
    ranks = {each: [int(n) for n in _RANK.findall(each)] for each in names if _RANK.sub("#", each) == pattern}
    columns = ({*column} for column in zip(*ranks.values(), strict=False))
    counted = any(len(each) > 1 and 0 in each for each in columns)
    return [each for each in ranks if each != name] if counted else []


def _saved_by_one_rank(name: str, headers: Sequence[tuple[Metadata, Sequence[Tensor]]]) -> bool:
    """Such a save has an index, and no tensor at an offset."""
    try:
        places = [
            each for metadata, _ in headers for each in json.loads(metadata.get(DCP_PLACES, "{}")).values()
        ]
        return name.endswith(".json") and not any(any(each["saved_offsets"]) for each in places)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return False
