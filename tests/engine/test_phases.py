"""A plan of three phases under every executor: count numbers, join them in order, and write a file from both."""

import contextlib
import itertools
import os
import random
import threading
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

from prep.core.errors import Damaged
from prep.core.settings import Role, key, positive
from prep.engine import executor, feed, parts, ranks, stream
from prep.engine.build import produce
from prep.engine.job import Job, Layout, Target
from prep.engine.phases import Fold, Map, OrderedUnit, Outcome, Plan, Position, Unit
from prep.engine.stage import Stage, work_stem
from prep.stores.files import Input
from tests.corpora import contents
from tests.engine.together import at_once
from tests.engine.toy import Settings

UNITS, BATCHES, PER_FILE = 24, 3, 9


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(stream, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(feed, "PART_SECONDS", 0)


def values(number):
    return np.full(100, number, "<u4")


def expected(batches=UNITS * BATCHES):
    files = {
        f"{first // PER_FILE}.bin": b"".join(
            map(bytes, map(values, range(first, min(first + PER_FILE, batches))))
        )
        for first in range(0, batches, PER_FILE)
    }
    return files | {f"{n}.txt": f"{n * n} {batches}".encode() for n in range(4)}


@dataclass(frozen=True)
class Budget:
    batches: int | None = key(None, positive, "Batches to join.", Role.SELECTION)


@dataclass
class Toy:
    budget: int | None = None
    dies_at: tuple | None = None
    version: int = 0
    """Stands for the inputs. No result or checkpoint of another version is used."""
    did: list = field(default_factory=list)

    def note(self, stage, *step):
        if step == self.dies_at:
            raise KeyboardInterrupt
        self.did.append((*step, stage.job.layout.rank))

    def can_resume(self, cursor):
        return cursor["version"] == self.version and cursor["count"] <= (self.budget or UNITS * BATCHES)

    def squares(self, stages):
        def square(stage, n):
            self.note(stage, "square", n)
            return n * n

        return Map(lambda: (Unit(f"square {n}", n) for n in range(4)), square)

    def joining(self, stages):
        [stage] = stages

        def source(start):
            for number in range(start.group, UNITS):
                batches = [lambda n=number * BATCHES + at: n for at in range(BATCHES)]
                unit = OrderedUnit(Position(number), BATCHES, batches.__iter__)
                yield unit.after(start.batch) if number == start.group else unit

        def compute(number):
            self.note(stage, "compute", number)
            return values(number)

        def consume(feed):
            files = feed.stream(stage)
            cursor = files.resume(self.can_resume) or {"position": (), "count": 0}
            count = cursor["count"]
            with contextlib.closing(feed.results(Position(*cursor["position"]))) as results:
                for position, result in itertools.islice(results, self.budget and self.budget - count):
                    self.note(stage, "consume", count)
                    files.append(name := f"{count // PER_FILE}.bin", result)
                    if (count := count + 1) % PER_FILE == 0:
                        files.close(name)
                    files.checkpoint({"position": position, "count": count, "version": self.version})
                    feed.passed(position)
            if count % PER_FILE:
                files.close(f"{count // PER_FILE}.bin")
            return [Outcome(files.closed, {"batches": count})]

        return Fold(
            "joined",
            source,
            compute,
            consume,
            lambda result: (None, {"values": result}),
            lambda batch: batch.array("values", "<u4"),
            UNITS * BATCHES,
            shares_writing=True,
            budget=self.budget,
            measure=lambda result: (1, 1),
            version=lambda position: self.version,
        )

    def labels(self, stages):
        def label(stage, n):
            self.note(stage, "label", n)
            file, results = stage.create(f"{n}.txt"), stage.unit_results
            file.write(f"{results[f'square {n}']} {results['joined']['batches']}".encode())
            stage.keep(file)

        return Map(lambda: (Unit(f"label {n}", n) for n in range(4)), label)

    def run(self, rank=0, world=1, workers=1):
        inputs = [Input("numbers", role="hub", version=str(self.version))]
        plan = Plan(
            [Target("toy", Budget(self.budget), inputs, patterns=["*.txt", "*.bin"], tracks_inputs=True)],
            lambda stages: [Outcome(stages[0].unit_files, {})],
            phases=[self.squares, self.joining, self.labels],
        )
        return produce(Job("toy", Path("out").absolute(), workers, layout=Layout(rank, world)), plan).built

    def ranks_that(self, step):
        return {rank for name, _, rank in self.did if name == step}

    def times(self, step):
        return sum(name == step for name, *_ in self.did)


@pytest.mark.parametrize("workers", [1, 4])
def test_one_process_passes_results_through_memory(workers, monkeypatch):
    monkeypatch.delattr(Stage, "create_scratch")
    assert Toy().run(workers=workers) and contents("out") == expected()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_ranks_in_turn_divide_the_first_phase_and_the_last_does_the_rest(order):
    toy = Toy()
    assert [bool(toy.run(rank, 3)) for rank in order] == [False, False, True]
    assert contents("out") == expected()
    assert (toy.ranks_that("square"), toy.ranks_that("label")) == ({0, 1, 2}, {order[-1]})


@pytest.mark.parametrize("world", [2, 3])
def test_ranks_at_once_share_every_phase_and_do_nothing_twice(world, monkeypatch):
    toy = Toy()
    at_once(monkeypatch, world, lambda rank: toy.run(rank, world))
    assert contents("out") == expected() and ".prep" not in os.listdir("out")
    assert toy.ranks_that("square") == toy.ranks_that("label") == set(range(world))
    assert len(toy.ranks_that("compute")) >= world - 1 and len(toy.ranks_that("consume")) == 1
    assert len({step[:2] for step in toy.did}) == len(toy.did)


@pytest.mark.parametrize("world", [1, 2])
def test_a_fold_stops_the_work_at_its_budget(world, monkeypatch):
    toy = Toy(budget=2 * PER_FILE)
    at_once(monkeypatch, world, lambda rank: toy.run(rank, world))
    assert contents("out") == expected(2 * PER_FILE)
    assert toy.times("compute") <= 2 * PER_FILE + 6 * world


@pytest.mark.parametrize("step", [("square", 1), ("compute", 40), ("consume", 40), ("label", 2)])
@pytest.mark.parametrize("again", [1, 2, 3])
def test_any_number_of_ranks_finishes_what_a_death_left(step, again, monkeypatch):
    first, second = Toy(dies_at=step), Toy()

    def run_or_die(rank):
        with contextlib.suppress(KeyboardInterrupt):
            assert not first.run(rank, 2)
        return rank == 0

    at_once(monkeypatch, 2, run_or_die)
    at_once(monkeypatch, again, lambda rank: second.run(rank, again))
    assert contents("out") == expected()
    assert first.times("consume") + second.times("consume") == UNITS * BATCHES


def die_while_writing(toy, monkeypatch):
    """Leave the Fold of two ranks complete, and the first files of each written."""
    write = executor.write_places

    def write_some(file, places, holder):
        if int(Path(file.name).stem) >= 4:
            raise KeyboardInterrupt
        write(file, places, holder)

    def run(rank):
        with contextlib.suppress(KeyboardInterrupt):
            toy.run(rank, 2)
        return rank == 0

    with monkeypatch.context() as patch:
        patch.setattr(executor, "write_places", write_some)
        at_once(monkeypatch, 2, run)


def test_files_written_from_an_earlier_input_do_not_cost_the_new_parts(monkeypatch):
    die_while_writing(Toy(), monkeypatch)
    toy = Toy(version=1)
    at_once(monkeypatch, 2, lambda rank: toy.run(rank, 2))
    assert contents("out") == expected()


@pytest.mark.parametrize("world", [1, 2])
def test_a_file_is_not_resumed_from_places_whose_parts_are_gone(world, monkeypatch):
    die_while_writing(Toy(), monkeypatch)
    toy = Toy(budget=4)
    at_once(monkeypatch, world, lambda rank: toy.run(rank, world))
    assert contents("out") == expected(4)


def test_a_larger_budget_goes_on_in_a_file_that_ranks_have_written(monkeypatch):
    def run_until_labels(rank):
        with contextlib.suppress(KeyboardInterrupt):
            Toy(budget=2 * PER_FILE + 4, dies_at=("label", rank)).run(rank, 2)
        return rank == 0

    collector = executor._part_collector

    def collecting_at_once(holder, units):
        discard = collector(holder, units)
        holder.on_close(discard)
        return discard

    with monkeypatch.context() as patch:
        patch.setattr(executor, "_part_collector", collecting_at_once)
        at_once(monkeypatch, 2, run_until_labels)
    toy = Toy()
    assert toy.run() and contents("out") == expected()
    assert toy.times("consume") == UNITS * BATCHES - (2 * PER_FILE + 4)


def test_ranks_share_the_work_again_after_an_input_has_changed(monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        Toy(dies_at=("consume", 70)).run()
    toy = Toy(version=1)
    at_once(monkeypatch, 2, lambda rank: toy.run(rank, 2))
    assert contents("out") == expected() and toy.ranks_that("compute") - toy.ranks_that("consume")


def test_ranks_share_the_work_again_after_its_parts_are_lost(monkeypatch):
    """As after damage, or on a machine that has only the journals from a store."""
    die_while_writing(Toy(), monkeypatch)
    for path in Path("out/.prep/toy").glob("*@*"):
        if not path.name.startswith("journal"):
            path.unlink()
    toy = Toy()
    at_once(monkeypatch, 2, lambda rank: toy.run(rank, 2))
    assert contents("out") == expected() and toy.ranks_that("compute") - toy.ranks_that("consume")


@pytest.mark.parametrize("slow", [0, 1])
def test_a_rank_goes_on_when_another_has_written_its_file_and_deleted_the_parts(slow, monkeypatch):
    """Shares overlap when a rank ends or comes back between the moments at which two others divide the files."""
    write, meet = executor.write_places, ranks.Team._meet
    has_begun, is_overtaken = threading.Event(), threading.Event()

    def meet_and_take_all(team):
        meet(team)
        if team._meetings == 2:
            team._share = Layout()

    def write_in_turn(file, places, holder):
        if holder.job.layout.rank == slow:
            has_begun.set()
            assert is_overtaken.wait(60)
            holder.catch_up()
        else:
            assert has_begun.wait(60)
            if file.name.endswith("7.bin"):
                is_overtaken.set()
        write(file, places, holder)

    monkeypatch.setattr(ranks.Team, "_meet", meet_and_take_all)
    monkeypatch.setattr(executor, "write_places", write_in_turn)
    toy = Toy()
    at_once(monkeypatch, 2, lambda rank: toy.run(rank, 2))
    assert contents("out") == expected()


def run_with_cuts(cuts, dies_in):
    """Store ten letters in parts that end at `cuts`, note in another part where the sixth lies, and write it."""
    letters = b"abcdefghij"

    def die_if(step):
        if step == dies_in:
            raise KeyboardInterrupt

    def storing(stages):
        def consume(feed):
            entries, start = [], 0
            while start < len(letters):
                if not (entry := stages[0].finished(f"from {start}")):
                    part = parts.PartWriter(stages[0], f"from {start}")
                    part.add(letters=letters[start : (stop := min(cut for cut in cuts if cut > start))])
                    entry = part.close(stop=stop)
                    die_if("storing")
                entries.append(entry)
                start = entry.info["stop"]
            return [Outcome(entries, {})]

        return Fold("letters", lambda start: [], lambda batch: batch, consume)

    def stored(stage):
        return [parts.read_part(stage, entry)[0] for entry in stage.unit_files]

    def find(stage, _):
        sizes = [len(batch.array("letters")) for batch in stored(stage)]
        part = parts.PartWriter(stage, "place")
        part.add([(number, at) for number, size in enumerate(sizes) for at in range(size)][5])
        part.close()

    def write(stage, _):
        die_if("writing")
        *batches, place = stored(stage)
        file = stage.create("sixth.txt")
        file.write(batches[place.data[0]].array("letters").read()[place.data[1] :][:1])
        stage.keep(file)

    def one_unit(run):
        return lambda stages: Map(lambda: [Unit(run.__name__, None)], run)

    plan = Plan(
        [Target("toy", Settings(), [], ["sixth.txt"])], phases=[storing, *map(one_unit, [find, write])]
    )
    with pytest.raises(KeyboardInterrupt) if dies_in else contextlib.nullcontext():
        produce(Job("toy", Path("out").absolute()), plan)


@pytest.mark.parametrize("dies_again", [False, True])
def test_nothing_points_into_parts_that_were_cut_anew_after_damage(dies_again):
    run_with_cuts([4, 10], "writing")
    [first] = Path("out/.prep/toy").glob(f"{work_stem('from 0')}@*")
    first.write_bytes(b"")
    if dies_again:
        next(Path("out/.prep/toy").glob(f"{work_stem('place')}@*")).unlink()
        run_with_cuts([2, 10], "storing")
    run_with_cuts([2, 10], None)
    assert contents("out") == {"sixth.txt": b"f"}


@pytest.fixture
def stage():
    job = Job("toy", Path("out").absolute())
    job.work_folder("toy").mkdir(parents=True)
    with contextlib.closing(Stage(job, Target("toy", Settings(), []))) as opened:
        yield opened


@pytest.mark.parametrize("seed", range(20))
def test_any_range_of_a_part_reads_back_and_any_damage_to_it_is_noticed(stage, seed, monkeypatch):
    monkeypatch.setattr(parts, "_BLOCK", 64)
    rng, writer = random.Random(seed), parts.PartWriter(stage, "part")
    arrays = [np.frombuffer(rng.randbytes(4 * rng.choice([0, 1, 16, 17, 200])), "<u4") for _ in range(4)]
    for number, array in enumerate(arrays):
        writer.add({"number": number}, ids=iter(np.array_split(array, rng.randint(1, 5))))
    batches = parts.read_part(stage, writer.close())
    assert [batch.data for batch in batches] == [{"number": number} for number in range(4)]
    for batch, array in zip(batches, arrays, strict=True):
        start, stop = sorted(rng.choices(range(len(array) + 1), k=2))
        stored = batch.array("ids", "<u4")[start:stop]
        assert stored.read().tolist() == array[start:stop].tolist()
        if start < stop:
            data = bytearray(stage.path_of("part").read_bytes())
            data[stored.offset + rng.randrange(4 * start, 4 * stop)] ^= 1
            stage.path_of("part").write_bytes(data)
            with pytest.raises(Damaged):
                stored.read()
