"""sft with packing beside TRL's own preparation, its memory at ten times the input, and two ranks beside one."""

import itertools
import json
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.hidden_states import MODEL, chats_file
from benchmarks.measure import Bench, Command, Row
from benchmarks.ranks import two_ranks

CHATS, MAX_LENGTH = 100_000, 4096
_ROLES = {"human": "user", "observation": "user", "gpt": "assistant", "function_call": "assistant"}


def rows(bench: Bench) -> Iterator[Row]:
    count = max(10, round(CHATS * bench.scale))

    def chats(number: int) -> Path:
        return (
            bench.built(f"sft-{number}", lambda folder: _write_chats(bench, folder, number)) / "chats.jsonl"
        )

    def job(number: int) -> Command:
        keys = f"dataset.path={chats(number)}", f"model={MODEL}", f"max_length={MAX_LENGTH}"
        return bench.prep("task=sft", "pack=true", *keys)

    [ours] = bench.best(job(count))
    train = json.loads((bench.out / "sft.prep.json").read_text())["stats"]["splits"]["train"]
    # TRL gets a tenth. Only its preparation is scaled up, and its start-up counts once.
    whole = bench.once(bench.peer("trl_prepare", chats(count // 10), MODEL, MAX_LENGTH, bench.out))
    theirs = whole.seconds + 9 * float((bench.out / "seconds").read_text())
    case = f"sft of {count:,} chats, packed"
    beside = f"TRL, {theirs:.0f} s (scaled from a tenth)"
    yield Row(case, f"{ours.seconds:.1f} s", beside, theirs / ours.seconds, "× as fast", at_least=10)
    fill = 100 * train["tokens"] / (train["rows"] * MAX_LENGTH)
    yield Row(f"{case}: fill", f"{fill:.2f}%", "", fill, "%", at_least=98)
    small, large = (_peak_megabytes(bench, job(number)) for number in (count // 2, 5 * count))
    yield Row(
        f"sft of {5 * count:,} chats: memory of all processes",
        f"{large:.0f} MB",
        "",
        large,
        "MB",
        at_most=500,
    )
    yield Row(
        "the same, beside a tenth of the input",
        f"{large:.0f} MB",
        f"{small:.0f} MB",
        large / small,
        "×",
        at_most=1.2,
    )
    keys = f"dataset.path={chats(5 * count)}", f"model={MODEL}", f"max_length={MAX_LENGTH}"
    yield from two_ranks(bench, "sft", "pack=true", *keys)


def _write_chats(bench: Bench, folder: Path, count: int) -> None:
    """Repeat the sample chats as plain messages, which TRL reads too. A number makes every turn distinct."""
    rows = itertools.cycle(map(json.loads, chats_file(bench).read_bytes().splitlines()))
    with (folder / "chats.jsonl").open("w") as file:
        for number, row in enumerate(itertools.islice(rows, count)):
            turns = [("system", row["tools"])] * (row["tools"] != "[]")
            turns += [(_ROLES[turn["from"]], turn["value"]) for turn in row["conversations"]]
            messages = [{"role": role, "content": f"{number} {text}"} for role, text in turns]
            file.write(json.dumps({"messages": messages}) + "\n")


def _peak_megabytes(bench: Bench, command: Command) -> float:
    """Sample the memory of a job and its workers together, with shared pages counted once."""
    peak, timer = 0, threading.Thread(target=bench.once, args=[command])
    timer.start()
    while timer.is_alive():
        try:
            started = [
                each for child in psutil.Process().children() for each in child.children(recursive=True)
            ]
            peak = max(peak, sum(each.memory_full_info().pss for each in started))
        except psutil.Error:  # one has just ended
            pass
        timer.join(0.1)
    if not (bench.out / "sft.prep.json").exists():
        raise SystemExit(f"{subprocess.list2cmdline(command)} failed.")
    return peak / 1e6
