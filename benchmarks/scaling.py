"""Each task at one and ten times a size, and on awkward shapes. Nothing may grow faster than its work."""

import itertools
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import prep
from benchmarks import corpus
from benchmarks.hidden_states import MODEL, thin_model
from benchmarks.measure import Bench, Row
from prep.checkpoints.header import Spec, encode_header
from tests.gguf_made import Raw, write_gguf

Case = Callable[[Bench, Path, int], list[str]]
"""Writes its input of a given size into a folder, and returns the job."""


def _texts(bench: Bench) -> Iterator[str]:
    return itertools.cycle(
        pq.read_table(corpus.parquet(bench) / "part-0.parquet")["text"][:10_000].to_pylist()
    )


def _small_files(bench: Bench, folder: Path, count: int) -> list[str]:
    for number, text in zip(range(count), _texts(bench), strict=False):
        (folder / f"{number // 1000}").mkdir(exist_ok=True)
        (folder / f"{number // 1000}/{number}.txt").write_text(text)
    return ["task=tokenize", f"dataset.path={folder}"]


def _one_document(bench: Bench, folder: Path, megabytes: int) -> list[str]:
    with open(folder / "input.txt", "wb") as file:
        for text in itertools.takewhile(lambda _: file.tell() < megabytes * 1e6, _texts(bench)):
            file.write(text.encode() + b"\n")
    return ["task=tokenize", f"dataset.path={folder}"]


def _one_line(bench: Bench, folder: Path, megabytes: int) -> list[str]:
    with open(folder / "input.jsonl", "wb") as file:
        file.write(
            b'{"text": "\\ud83d\\ude00'
        )  # with an emoji, Python's string takes four bytes per character
        for text in itertools.takewhile(lambda _: file.tell() < megabytes * 1e6, _texts(bench)):
            file.write(json.dumps(text + "\n")[1:-1].encode())
        file.write(b'"}\n')
    return ["task=tokenize", f"dataset.path={folder}"]


def _mix(bench: Bench, folder: Path, millions: int) -> list[str]:
    prep.run(
        "tokenize",
        dataset=corpus.parquet(bench),
        tokens=f"{millions}M",
        val_tokens=0,
        out=folder,
        tracking="none",
    )
    return ["task=mix", f"inputs={folder}", "shuffle=true"]


def _checkpoint(task: str, shape: tuple[int, ...]) -> Case:
    def case(bench: Bench, folder: Path, count: int) -> list[str]:
        data = (np.random.default_rng(0).standard_normal(shape, np.float32).view(np.uint32) >> 16).astype(
            "<u2"
        )
        header = encode_header([Spec(f"layers.{n}.up.weight", "BF16", shape) for n in range(count)], {})
        with open(path := folder / "a.safetensors", "wb") as file:
            file.writelines([header, *[data.tobytes()] * count])
        (folder / "b.safetensors").hardlink_to(path)
        keys = {"split": [f"input=[{path},{folder}/b.safetensors]", "recipe=auto"], "convert": ["include=up"]}
        return [f"task={task}", f"input={path}", *keys.get(task, [])]

    return case


def _gguf(bench: Bench, folder: Path, count: int) -> list[str]:
    tensor = Raw((4096, 1024), 1, np.random.default_rng(0).standard_normal(1 << 22).astype("<f2").tobytes())
    write_gguf(folder / "model.gguf", {f"blk.{n}.weight": tensor for n in range(count)})
    return ["task=gguf_extract", f"input={folder}/model.gguf", "tensors=all"]


def _samples(bench: Bench, folder: Path, count: int) -> list[str]:
    turns = (
        [{"role": "user", "content": t[:300]}, {"role": "assistant", "content": t[300:600]}]
        for t in _texts(bench)
    )
    with open(folder / "chats.jsonl", "w") as file:
        file.writelines(json.dumps({"messages": each}) + "\n" for each in itertools.islice(turns, count))
    return ["task=samples", f"dataset.path={folder}/chats.jsonl", f"model={MODEL}"]


def _hidden_states(bench: Bench, folder: Path, count: int) -> list[str]:
    bench.once([*bench.prep(*_samples(bench, folder, count)), f"out={folder}/samples"])
    model = bench.built("thin-model", thin_model)
    return ["task=hidden_states", f"input={folder}/samples", f"model={model}", "layers=0", "dtype=float32"]


_CASES: dict[str, tuple[Case, int]] = {
    "tokenize, {:,} small files": (_small_files, 100_000),
    "tokenize, one document of {:,} MB": (_one_document, 1000),
    "tokenize, one JSONL line of {:,} MB": (_one_line, 200),
    "mix with shuffle, {:,}M tokens": (_mix, 300),
    **{
        f"{task}, {{:,}} small tensors": (_checkpoint(task, (16, 64)), 100_000)
        for task in ("shard", "merge", "split", "convert")
    },
    "convert, {:,} layers of 8 MB": (_checkpoint("convert", (1024, 4096)), 100),
    "gguf_extract, {:,} tensors of 8 MB": (_gguf, 60),
    "samples, {:,} chats": (_samples, 10_000),
    "hidden_states, {:,} rows, a model of one block": (_hidden_states, 1000),
}


def rows(bench: Bench) -> Iterator[Row]:
    folder = bench.work / "scaling"
    for name, (case, size) in _CASES.items():
        tenth, timings = max(1, round(size * bench.scale / 10)), []
        for count in (tenth, 10 * tenth):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            timings.append(bench.once(bench.prep(*case(bench, folder, count))))
        small, large = (f"{each.seconds:.1f} s, {each.megabytes:.0f} MB" for each in timings)
        ratio = timings[1].seconds / timings[0].seconds
        yield Row(name.format(10 * tenth), large, f"a tenth of it, {small}", ratio, "× the time", at_most=10)
        if name == "convert, {:,} small tensors":
            each = (timings[1].cpu_seconds - timings[0].cpu_seconds) / (9 * tenth) * 1e6
            yield Row(f"{name.format(10 * tenth)}, each", f"{each:.0f} µs of CPU", "", each, "µs", at_most=30)
        if case is _one_line:
            yield Row(
                f"{name.format(10 * tenth)}, memory", large, "", timings[1].megabytes, "MB", at_most=1000
            )
    shutil.rmtree(folder)
