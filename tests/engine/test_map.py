import itertools
from pathlib import Path

import pytest

from prep.engine.build import produce
from prep.engine.job import Job, Layout, Target
from prep.engine.phases import Map, Plan, Unit
from tests.corpora import contents
from tests.engine.toy import Settings

COUNT = 7
EXPECTED = {f"{n}.txt": b"x" * n for n in range(COUNT)}


def build(ran, fail_at=None, workers=1, rank=0, world=1, **options):
    def run(stage, number):
        if number == fail_at:
            raise KeyboardInterrupt
        file = stage.create(f"{number}.txt")
        file.write(b"x" * number)
        stage.keep(file)
        ran.append(number)
        return {"letters": number}

    units = Map(lambda: (Unit(str(n), n) for n in range(COUNT)), run, **options)
    job = Job("toy", Path("out").absolute(), workers, layout=Layout(rank, world))
    return produce(job, Plan([Target("toy", Settings(), [], patterns=["*.txt"])], units=units))


def assert_whole(produced):
    [manifest] = produced.built
    assert [entry.path for entry in manifest.files] == list(EXPECTED)
    assert manifest.stats == {"letters": 21} and contents("out") == EXPECTED


@pytest.mark.parametrize("workers", [1, 4])
def test_files_come_in_order_and_counts_add_up(workers):
    assert_whole(build([], workers=workers))


def test_only_unfinished_and_damaged_units_run_again():
    with pytest.raises(KeyboardInterrupt):
        build([], fail_at=4)
    next(path for path in Path("out/.prep/toy").iterdir() if path.read_bytes() == b"xx").write_text("?")
    assert_whole(build(ran := []))
    assert ran == [2, 4, 5, 6]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize(
    ("options", "shares"),
    [({}, [[0, 3, 6], [1, 4], [2, 5]]), ({"contiguous": True, "total": COUNT}, [[0, 1, 2], [3, 4], [5, 6]])],
)
def test_ranks_in_any_order_do_each_unit_once(order, options, shares):
    for rank in order:
        produced = build(ran := [], rank=rank, world=3, **options)
        assert ran == shares[rank]
    assert_whole(produced)
