import contextlib
import gzip
import itertools
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from prep import PrepError
from prep.cli.main import main
from prep.engine import executor, feed, stream
from prep.text import corpus
from prep.text.readers import framing
from prep.tokens.output import TokenOutput
from tests.corpora import contents, expected, texts, tokenize, write_jsonl, write_parquet, written

ROWS = texts(6000)


@pytest.fixture
def source(monkeypatch):
    monkeypatch.setattr(framing, "BATCH_BYTES", 10_000)
    monkeypatch.setattr(corpus, "SMALL_FILE", 0)
    write_parquet("in/0.parquet", [None, *ROWS[1:2000]], group=100)
    write_jsonl("in/1.jsonl", ROWS[2000:4000])
    Path("in/2.jsonl.gz").write_bytes(gzip.compress(write_jsonl("plain", ROWS[4000:]).read_bytes()))
    return [None, *ROWS[1:]]


def rank(number, world, out="out", **keys):
    return tokenize("in", out, layout={"rank": number, "world_size": world}, workers=1, **keys)


@pytest.mark.parametrize(
    "world, tokens, val_tokens", [(2, None, 500), (3, 150_000, 100), (5, 100, 1500), (9, 1, 0)]
)
def test_ranks_in_any_order_give_the_bytes_and_stats_of_one_process(source, world, tokens, val_tokens):
    keys = {"tokens": tokens, "val_tokens": val_tokens}
    results = [rank(number, world, **keys) for number in random.Random(world).sample(range(world), world)]
    assert results[:-1] == [None] * (world - 1)
    assert written("out") == expected(source, **keys)
    assert results[-1].stats == tokenize("in", "one", **keys).stats
    assert sorted(os.listdir("out")) == ["tokens.prep.json", "train.bin", "val.bin"]


def test_more_ranks_than_pieces(capsys):
    write_jsonl("in/a.jsonl", ROWS[:10])
    assert [rank(number, 4) is None for number in (3, 0, 2, 1)] == [True, True, True, False]
    assert "Still missing: rank 1, 2." in capsys.readouterr().out
    assert written("out") == expected(ROWS[:10])


def test_ranks_divide_a_budget_that_is_a_small_part_of_the_source(source, encoded):
    counts = []
    for number in range(3):
        rank(number, 3, tokens=50_000, val_tokens=100)
        counts.append(len(encoded) - sum(counts))
    needed = tokenize("in", "one", tokens=50_000, val_tokens=100).stats["rows"]["read"]
    assert all(needed / 5 < count < needed / 3 + 500 for count in counts)


def test_the_world_size_may_change_and_no_piece_is_encoded_twice(source, encoded):
    rank(1, 3)
    rank(0, 2)
    rank(1, 2)
    assert (written("out"), len(encoded)) == (expected(source), len(source))


def test_a_bad_row_counts_only_before_the_cut(source):
    with open("in/1.jsonl", "a") as file:
        file.write("broken\n")
    assert [rank(number, 2, tokens=100_000, val_tokens=10) for number in range(2)][1].stats["rows"][
        "bad"
    ] == 0
    rank(0, 2, "all")
    with pytest.raises(PrepError, match=r"1.jsonl, row 2000 \(line 2001\)"):
        rank(1, 2, "all")


def test_a_killed_last_rank_is_rerun_alone_and_has_deleted_its_parts(source, encoded, monkeypatch):
    monkeypatch.setattr(stream, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(feed, "PART_SECONDS", 0)
    rank(0, 2)
    before, write = set(os.listdir("out/.prep/tokens")), TokenOutput.write

    def dying(self, *arguments):
        if self.counts["train"].documents > 3750:
            raise KeyboardInterrupt
        write(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TokenOutput, "write", dying)
        rank(1, 2)
    assert len(before.intersection(os.listdir("out/.prep/tokens"))) < len(before) / 2
    rank(1, 2)
    assert written("out") == expected(source)
    assert len(encoded) < len(source) + 500  # what was in hand


class Together:
    """Runs rank 0 on a thread. It has joined when `start` returns, and begins its share once `go` is set."""

    def __init__(self, monkeypatch, pool):
        self.joined, self.go, self._pool = threading.Event(), threading.Event(), pool
        store = feed.store_share

        def store_share(stage, fold, layout, share, advance):
            if layout.rank == 0:
                self.joined.set()
                assert self.go.wait(60)
            else:
                self.lead()
            store(stage, fold, layout, share, advance if layout.rank else self.follow)

        monkeypatch.setattr(feed, "store_share", store_share)

    def start(self, **keys):
        self.follower = self._pool.submit(rank, 0, 2, **keys)
        assert self.joined.wait(60)

    def follow(self, amount):
        pass

    def lead(self):
        self.go.set()


@pytest.fixture
def together(monkeypatch):
    monkeypatch.setattr(feed, "PART_BYTES", 20_000)
    monkeypatch.setattr(stream, "CHECKPOINT_SECONDS", 0)
    with ThreadPoolExecutor(1) as pool:
        yield (made := Together(monkeypatch, pool))
        made.go.set()


def test_the_consumer_writes_everything_before_the_finishing_step(source, encoded, together, monkeypatch):
    late, write = [], TokenOutput.write

    def watched(self, part, runs, *more):
        late.extend(runs if any(Path("out").rglob("*finishing.lock")) else ())
        write(self, part, runs, *more)

    monkeypatch.setattr(TokenOutput, "write", watched)
    together.start()
    made = rank(1, 2)
    assert (together.follower.result(), late) == (None, [])
    assert (written("out"), len(encoded)) == (expected(source), len(source))
    assert made.stats == tokenize("in", "one").stats
    assert sorted(os.listdir("out")) == ["tokens.prep.json", "train.bin", "val.bin"]


def test_a_rank_that_is_ahead_takes_the_small_units_of_the_consumer(source, encoded, together):
    def lead():
        together.go.set()
        together.follower.result()
        taken.append(len(encoded))

    together.lead, taken = lead, []
    together.start()
    rank(1, 2)
    assert taken[0] >= 4000  # all but the compressed file, which is too large to take
    assert (written("out"), len(encoded)) == (expected(source), len(source))


def test_the_consumer_keeps_its_work_when_another_rank_dies(source, encoded, together, capsys):
    def follow(amount):
        if next(batches) == 16:
            raise KeyboardInterrupt

    together.follow, batches = follow, itertools.count()
    together.start()
    assert rank(1, 2) is None
    assert isinstance(together.follower.exception(), KeyboardInterrupt)
    assert "Still missing: rank 0." in capsys.readouterr().out
    rank(0, 2)
    assert written("out") == expected(source)
    assert len(encoded) < len(source) + 1500  # what the dead rank had in hand


def test_ranks_at_once_stop_at_a_budget(source, together):
    keys = {"tokens": 60_000, "val_tokens": 300}
    together.start(**keys)
    rank(1, 2, **keys)
    assert written("out") == expected(source, **keys)


SHARDED = {"shard_tokens": 21_000, "val_tokens": 3000, "val_every": 7}


@pytest.mark.parametrize("format", ["llmc", "olmo", "datatrove", "npy"])
def test_ranks_at_once_share_the_writing_of_shards(source, encoded, together, monkeypatch, format):
    writers, write = [], executor.write_places

    def watched(file, places, holder):
        writers.append(holder.job.layout.rank)
        write(file, places, holder)

    monkeypatch.setattr(executor, "write_places", watched)
    together.start(format=format, **SHARDED)
    made = rank(1, 2, format=format, **SHARDED)
    made = together.follower.result() or made
    assert len(encoded) == len(source)
    assert writers.count(0) - writers.count(1) in (0, 1) and len(writers) > 8
    assert made.stats == tokenize("in", "one", format=format, **SHARDED).stats
    assert contents("out") == contents("one")


@pytest.mark.parametrize("format", ["llmc", "datatrove"])
@pytest.mark.parametrize("dies_in", ["fold", "writing"])
def test_one_process_finishes_the_shards_that_ranks_began(source, together, monkeypatch, format, dies_in):
    owner, name = (TokenOutput, "write") if dies_in == "fold" else (executor, "write_places")
    calls, original = itertools.count(), getattr(owner, name)

    def dying(*arguments):
        if next(calls) >= (50 if dies_in == "fold" else 8):
            raise KeyboardInterrupt
        original(*arguments)

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(owner, name, dying)
        together.start(format=format, **SHARDED)
        try:
            rank(1, 2, format=format, **SHARDED)
        finally:
            together.follower.exception()
    assert os.listdir("out") == [".prep"]
    assert (
        tokenize("in", "out", format=format, **SHARDED).stats
        == tokenize("in", "one", format=format, **SHARDED).stats
    )
    assert contents("out") == contents("one")


def test_ranks_cut_a_single_document_as_one_process_does():
    write_jsonl("in/a.jsonl", ["", " ".join(ROWS[:50]), ""])
    assert [rank(number, 2) for number in (0, 1)][1].stats == tokenize("in", "one").stats
    assert contents("out") == contents("one")


def test_a_damaged_part_is_encoded_again(source):
    rank(0, 2)
    time.sleep(0.02)
    with open(max(Path("out/.prep/tokens").iterdir(), key=os.path.getsize), "r+b") as file:
        file.seek(5000)
        file.write(b"\1\2\3\4")
    rank(1, 2)
    assert written("out") == expected(source)


@pytest.mark.parametrize(
    "layout, name", [("torchrun", "RANK"), ("slurm", "SLURM_PROCID"), ("slurm_array", "SLURM_ARRAY")]
)
def test_a_layout_without_its_variables_is_an_error(layout, name, capsys):
    assert main(["experiment=quickstart", f"layout={layout}"]) == 2
    assert name in capsys.readouterr().err


@pytest.mark.slow
def test_real_torchrun():
    for number in range(3):
        write_parquet(f"in/{number}.parquet", texts(3000, number, words=200), group=500)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=3",
        "--master-addr=127.0.0.1",
    ]
    job = ["-m", "prep", "task=tokenize", "dataset=in", "out=out", "layout=torchrun", "tracking=none"]
    done = subprocess.run(
        [*torchrun, f"--master-port={20000 + os.getpid() % 9999}", *job], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.count("Still missing"), done.stdout.count("wrote")) == (0, 2, 1), (
        done.stderr
    )
    tokenize("in", "one")
    assert contents("out") == contents("one")


def test_a_part_damaged_by_a_power_cut_is_detected(source):
    rank(0, 2)
    part = max(Path("out/.prep/tokens").iterdir(), key=os.path.getsize)
    status = part.stat()
    with open(part, "r+b") as file:
        file.write(bytes(5000))
    os.utime(part, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(PrepError, match="damaged"):
        rank(1, 2)
    rank(1, 2)
    assert written("out") == expected(source)
