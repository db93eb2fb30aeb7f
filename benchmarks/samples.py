"""Samples from two ranks of one core each, beside one such rank; and one long chat beside a longer one."""

import itertools
import json
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from benchmarks.hidden_states import MODEL, chats_file
from benchmarks.measure import Bench, Command, Row
from prep.chat.trainers import STATE

CHATS, EXCHANGES = 40_000, 400


def rows(bench: Bench) -> Iterator[Row]:
    count, cores = max(1, round(CHATS * bench.scale)), sorted(os.sched_getaffinity(0))

    def repeat_chats(folder: Path) -> None:
        lines = itertools.cycle(chats_file(bench).read_bytes().splitlines(keepends=True))
        (folder / "chats.jsonl").write_bytes(b"".join(itertools.islice(lines, count)))

    chats = bench.built(f"chats-{count}", repeat_chats)
    job = shlex.join(map(str, bench.prep("task=samples", f"dataset.path={chats}", f"model={MODEL}")))

    def ranks(world: int) -> Command:
        started = (
            f"taskset -c {cores[rank]} {job} layout.rank={rank} layout.world_size={world} &"
            for rank in range(world)
        )
        return ["sh", "-c", f"{' '.join(started)} wait; test -e {shlex.quote(str(bench.out / STATE))}"]

    one, two = bench.best(ranks(1), ranks(2))
    case = f"samples of {count:,} chats, two ranks of one core each"
    ours, beside = f"{two.seconds:.1f} s", f"one such rank, {one.seconds:.1f} s"
    yield Row(case, ours, beside, one.seconds / two.seconds, "× as fast", at_least=1.5)

    def long_chat(exchanges: int) -> Command:
        def write(folder: Path) -> None:
            said = (f"This is turn {at}. " * 10 for at in range(2 * exchanges))
            turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]
            (folder / "chat.jsonl").write_text(json.dumps({"messages": turns}))

        path = bench.built(f"chat-of-{exchanges}", write)
        return bench.prep("task=samples", f"dataset.path={path}", f"model={MODEL}")

    short, long = bench.best(long_chat(EXCHANGES), long_chat(4 * EXCHANGES))
    case, beside = (
        f"samples of one chat of {EXCHANGES} exchanges",
        f"four times as many, {long.seconds:.1f} s",
    )
    yield Row(
        case, f"{short.seconds:.1f} s", beside, short.seconds / long.seconds, "× the time", at_least=0.25
    )
