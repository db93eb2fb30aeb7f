"""sft with packing beside TRL's own preparation, its memory at ten times the input, and two ranks beside one."""

import functools
import importlib.util
import itertools
import json
import random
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
    yield Row(case, f"{ours.seconds:.1f} s", beside, theirs / ours.seconds, "× as fast", at_least=25)
    fill = 100 * train["tokens"] / (train["rows"] * MAX_LENGTH)
    yield Row(f"{case}: fill", f"{fill:.2f}%", "", fill, "%", at_least=98)
    yield from _with_tools(bench, max(10, count // 10))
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
    for kind in "text", "chat":
        folder = bench.built(f"sft-huge-{kind}", functools.partial(_write_huge, bench, kind))
        keys = f"dataset.path={folder}/rows.jsonl", f"model={MODEL}", f"max_length={MAX_LENGTH}"
        peak = bench.once(bench.prep("task=sft", *keys)).megabytes
        yield Row(f"sft, a {kind} of 50 MB: memory", f"{peak:.0f} MB", "", peak, "MB", at_most=600)
    keys = f"dataset.path={chats(5 * count)}", f"model={MODEL}", f"max_length={MAX_LENGTH}"
    yield from two_ranks(bench, "sft", "pack=true", *keys)


def _with_tools(bench: Bench, count: int) -> Iterator[Row]:
    """Time chats of about 30 turns with tools and calls, under Qwen2.5's template as TRL ships it."""
    [trl] = importlib.util.find_spec("trl").submodule_search_locations
    stock, marked = (Path(trl, "chat_templates", f"qwen2_5{end}.jinja") for end in ("", "_training"))
    many, few = (
        bench.built(f"sft-tools-{number}", functools.partial(_write_tool_chats, bench, number))
        / "chats.jsonl"
        for number in (2 * count, count // 5)
    )
    keys = f"dataset.path={many}", f"model={MODEL}", f"chat_template={stock}", f"max_length={2 * MAX_LENGTH}"
    [ours] = bench.best(bench.prep("task=sft", "pack=true", *keys))
    whole = bench.once(bench.peer("trl_prepare", few, MODEL, 2 * MAX_LENGTH, bench.out, marked))
    theirs = whole.seconds + 9 * float((bench.out / "seconds").read_text())
    case, beside = f"sft of {2 * count:,} long chats with tools", f"TRL, {theirs:.0f} s (scaled from a tenth)"
    yield Row(case, f"{ours.seconds:.1f} s", beside, theirs / ours.seconds, "× as fast", at_least=2)


def _write_tool_chats(bench: Bench, count: int, folder: Path) -> None:
    """Join four of the sample chats that have tools, in OpenAI's format. Arguments are JSON in a string."""
    rows = [
        row for row in map(json.loads, chats_file(bench).read_bytes().splitlines()) if row["tools"] != "[]"
    ]
    rng = random.Random(0)

    def message(number: int, turn: dict[str, str]) -> dict[str, object]:
        if turn["from"] != "function_call":
            role = "tool" if turn["from"] == "observation" else _ROLES[turn["from"]]
            return {"role": role, "content": f"{number} {turn['value']}"}
        call = json.loads(turn["value"])
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
        return {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": function}],
        }

    with (folder / "chats.jsonl").open("w") as file:
        for number in range(count):
            joined = rng.sample(rows, 4)
            tools = [
                {"type": "function", "function": each} for row in joined for each in json.loads(row["tools"])
            ]
            messages = [message(number, turn) for row in joined for turn in row["conversations"]]
            file.write(json.dumps({"messages": messages, "tools": json.dumps(tools)}) + "\n")


def _write_chats(bench: Bench, folder: Path, count: int) -> None:
    """Repeat the sample chats as plain messages, which TRL reads too. A number makes every turn distinct."""
    rows = itertools.cycle(map(json.loads, chats_file(bench).read_bytes().splitlines()))
    with (folder / "chats.jsonl").open("w") as file:
        for number, row in enumerate(itertools.islice(rows, count)):
            turns = [("system", row["tools"])] * (row["tools"] != "[]")
            turns += [(_ROLES[turn["from"]], turn["value"]) for turn in row["conversations"]]
            messages = [{"role": role, "content": f"{number} {text}"} for role, text in turns]
            file.write(json.dumps({"messages": messages}) + "\n")


def _write_huge(bench: Bench, kind: str, folder: Path) -> None:
    """Write a short row and two huge ones. A curly quote makes Python's strings twice their size."""
    rows = map(json.loads, chats_file(bench).read_bytes().splitlines())
    said = " ".join(turn["value"] for row in rows for turn in row["conversations"])
    said = said.encode("ascii", "ignore").decode() + "’"
    with (folder / "rows.jsonl").open("w") as file:
        for text in "Hello there", *[(said * (50_000_000 // len(said) + 1))[:50_000_000]] * 2:
            turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]
            row = {"text": text} if kind == "text" else {"messages": turns}
            file.write(json.dumps(row, ensure_ascii=False) + "\n")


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
