import math
import random
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from prep.core.errors import Damaged
from prep.engine import sorted_parts
from prep.engine.executor import run_remaining
from prep.engine.job import Job, Target
from prep.engine.sorted_parts import Sort
from prep.engine.sorting import Records
from prep.engine.stage import Stage


@pytest.fixture
def stage():
    job = Job("sort", Path("out"), 1)
    job.work_folder("sort").mkdir(parents=True)
    with closing(Stage(job, Target("sort", None, []))) as stage:
        yield stage


def sort(stage, lots, readers):
    def records(lot):
        rows = np.array([(key, len(data)) for key, data in lot], np.uint64).reshape(-1, 2)
        return [Records(rows, np.frombuffer(b"".join(data for _, data in lot), np.uint8))]

    phases = Sort(stage, "sort", 2, lambda rows: rows[:, 1].astype(int)).of(lots, records, readers)
    try:
        while True:
            run_remaining(stage, next(phases))
    except StopIteration as end:
        return end.value


def listed(records):
    data = np.split(records.data, records.rows[:, 1].astype(int).cumsum())
    return list(zip(records.rows[:, 0].tolist(), map(bytes, data), strict=False))


@pytest.mark.parametrize("seed", range(8))
def test_slices_and_ranges_give_what_a_stable_sort_does(stage, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(sorted_parts, "SLICE_BYTES", 3000)
    monkeypatch.setattr(sorted_parts, "_PAGES", rng.choice([10, 100]))
    monkeypatch.setattr(sorted_parts, "FAN_IN", rng.randint(2, 4))
    keys = [0, 2**64 - 1, *(rng.getrandbits(rng.choice([8, 64])) for _ in range(300))]
    lots = [
        [(rng.choice(keys), rng.randbytes(rng.randrange(9))) for _ in range(rng.randrange(60))]
        for _ in range(20)
    ]
    runs = sort(stage, [*lots, []], math.inf if seed % 2 else 0)
    right = sorted((each for lot in lots for each in lot), key=lambda each: each[0])
    slices = [listed(each.records()) for each in runs.slices()]
    assert [each for own in slices for each in own] == right and max(map(len, slices)) < 130
    assert len(runs.runs) <= (1 if seed % 2 else sorted_parts.FAN_IN)
    for start, last in (sorted(rng.choices(keys, k=2)) for _ in range(5)):
        found = listed(runs.sort.in_order(runs.read(range(start, last + 1))))
        assert found == [each for each in right if start <= each[0] <= last]


@pytest.mark.parametrize("array", ["pages", "page_index"])
def test_a_damaged_byte_is_noticed(stage, array):
    runs = sort(stage, [[(1, b"a"), (2, b"b")]], 0)
    [[part]] = runs.runs
    data = bytearray(stage.path_of(part.name).read_bytes())
    data[getattr(part, array)[0] + 8] ^= 1
    stage.path_of(part.name).write_bytes(data)
    with pytest.raises(Damaged):
        list(runs.read(range(3)))
