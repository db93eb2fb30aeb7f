"""Workers write the files that a Fold has assigned places in: shards whole, and a large file in ranges."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from prep.engine.cluster.worker import Files, Worker, WorkerStage
from prep.engine.manifest import BLOCK, BlockHash, FileEntry
from prep.engine.stage import RANGES, Stage, work_stem
from prep.engine.stream import PLACES, Place, read_places, write_places

RANGE_BYTES = 16 * BLOCK
LARGEST_SHARD = 1 << 30
"""Above this even one file of many is written in ranges."""
_MOST_RANGES = 10_000
"""S3 joins no more."""
_FETCHED_BYTES = 12 << 20


class Writing(NamedTuple):
    """A file to write, or a range of one."""

    stage: int
    name: str
    info: dict[str, Any] | None
    places: list[Place]
    size: int
    skipped: int = 0
    """The bytes of the first place that belong to the range before."""


class PlannedFile:
    """A file of which only the places exist."""

    def __init__(self, stages: Sequence[Stage], number: int, places: FileEntry, is_shard: bool) -> None:
        stage = self.stage = stages[number]
        self.number, self.places, self.name = number, places, places.path.removeprefix(PLACES)
        self._path, self.size, self._headers = stage.path_of(places.path), 0, list[Place]()
        for place in read_places(self._path):
            self.size += place.size
            self._headers += [place] if place.entry.get("at_start") else []
        store = stage.job.output.store
        may_join = bool(store.can_join or store.path) and stage.hashes_blocks(self.name) is not False
        self._step = max(RANGE_BYTES, -(-self.size // (_MOST_RANGES * BLOCK)) * BLOCK)
        is_large = self.size > (LARGEST_SHARD if is_shard else RANGE_BYTES)
        count = -(-self.size // self._step) if may_join and is_large else 0
        self.ranges = [f"{RANGES}{work_stem(places.path)}-{places.sha256[-20:]}/{n}" for n in range(count)]

    def writings(self) -> Iterator[Writing]:
        if not self.ranges:
            yield Writing(self.number, self.name, self.places.info, list(read_places(self._path)), self.size)
            return
        held, start, end, places = list[Place](), 0, 0, read_places(self._path)
        for number, name in enumerate(self.ranges):
            begin, stop = number * self._step, min(self.size, (number + 1) * self._step)
            held = held[-1:] if end > begin else []
            start = end - sum(place.size for place in held)
            while end < stop:
                if (place := next(places)).size:
                    held.append(place)
                    end += place.size
            if not self.stage.finished(name):
                own = held + (self._headers if number == 0 else [])
                yield Writing(self.number, name, None, own, stop - begin, begin - start)


def write(worker: Worker, writings: Sequence[Writing], parts: Files) -> None:
    holder = worker.stages[0]
    holder.lend(parts)
    for each in writings:
        file = (stage := worker.stages[each.stage]).create(each.name)
        start = -each.skipped
        for places in _fetched_together(each.places, holder):
            for place in places:
                if place.size and (start < 0 or start + place.size > each.size):
                    data = memoryview(place.fetch(holder)).cast("B")
                    file.write(data[max(0, -start) : each.size - start])
                else:
                    write_places(file, [place], holder)
                start += place.size
        info = each.info
        if each.name.startswith(RANGES) and isinstance(state := file.hash(), BlockHash):
            info = {"blocks": state.blocks().hex()}
        stage.keep(file, info)


def join(worker: Worker, number: int, name: str, info: Any, ranges: Sequence[tuple[FileEntry, str]]) -> None:
    """Make one file of its ranges, which an object store does without sending them."""
    stage, output = worker.stages[number], worker.job.output
    path = stage.folder / f"{work_stem(name)}@{stage.process}"
    output.store.join([output.name_of(stage.folder / work) for _, work in ranges], output.name_of(path))
    blocks = b"".join(bytes.fromhex(entry.info["blocks"]) for entry, _ in ranges if entry.info)
    size, time = sum(entry.bytes for entry, _ in ranges), 0 if worker.job.url else path.stat().st_mtime_ns
    stage.receive(FileEntry(name, size, BlockHash.joined(blocks), time, info), path.name)


def _fetched_together(places: Sequence[Place], holder: WorkerStage) -> Iterator[list[Place]]:
    """Yield groups of places, each after fetching what it needs of its part in one request."""
    group, part, extent = list[Place](), "", range(0)
    for place in itertools.chain(places, [None]):
        if place is None or place.part:
            own = _extent(place, holder) if place else range(0)
            both = range(min(own.start, extent.start), max(own.stop, extent.stop))
            if place and place.part == part and len(both) <= _FETCHED_BYTES:
                extent = both
            else:
                if part and len(extent) <= _FETCHED_BYTES:
                    holder.fetch(part, extent)
                yield group
                group, part, extent = [], (place and place.part) or "", own
        group += [place] if place else []


def _extent(place: Place, holder: Stage) -> range:
    array, ranges = place.source(holder)
    return array[int(ranges[0, 0]) if len(ranges) else 0 :].extent()
