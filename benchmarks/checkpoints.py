"""shard, merge and split, beside the limit that the disk and sha256 set, and beside huggingface_hub."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import prep
from benchmarks.measure import Bench, Command, Row
from prep.checkpoints.header import Spec, encode_header

_SHA256 = "import hashlib, sys; hashlib.file_digest(open(sys.argv[1], 'rb'), 'sha256')"
_DESIGN, _LAYER = (
    f"BailingMM2-Ming-Image{x}/BailingMM2-Ming-Image{x}_bf16.safetensors" for x in ("", "-Layer")
)
_NOISE = 1 << 22


def _write(path: Path, sizes: Mapping[str, float], noise: bytes) -> None:
    specs = [Spec(name, "BF16", (max(1, round(size / 2048)), 1024)) for name, size in sizes.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.write(encode_header(specs, {"format": "pt"}))
        for spec in specs:
            for at in range(0, spec.bytes, _NOISE):
                file.write(noise[: spec.bytes - at])


def _cases(bench: Bench, folder: Path, size: float) -> dict[str, tuple[Command, Command]]:
    """Writes two related checkpoints of about that size. Each case comes with its peer."""
    parts = {"model.layers": 160, "vision.blocks": 24, "connector": 16}
    sizes = {f"{part}.{n}.weight": size / 200 for part, count in parts.items() for n in range(count)}
    noise, shard_size = os.urandom(_NOISE), round(size / 3.9) + 10_000
    for name in (_DESIGN, _LAYER):
        _write(folder / name, sizes, noise)
    source, shards = folder / _DESIGN, folder / "shards"
    prep.run("shard", input=source, shard_size=f"{shard_size}B", out=shards, tracking="none")

    def peer(limit: int, files: Sequence[Path]) -> Command:
        return bench.peer("save_torch_state_dict", bench.out, limit, *files)

    return {
        "shard": (
            bench.prep("task=shard", f"input={source}", f"shard_size={shard_size}B"),
            peer(shard_size, [source]),
        ),
        "merge": (
            bench.prep("task=merge", f"input={shards}"),
            peer(10**15, sorted(shards.glob("*.safetensors"))),
        ),
        # The peer writes as many bytes, in two files, but compares nothing.
        "split": (
            bench.prep("task=split", f"input={folder}", "variants=bf16"),
            peer(round(size * 0.8), [source]),
        ),
    }


def rows(bench: Bench) -> Iterator[Row]:
    folder = bench.work / "checkpoints"
    try:
        yield from _rows(bench, folder)
    finally:
        for each in (folder, bench.out):
            shutil.rmtree(each, ignore_errors=True)


def _rows(bench: Bench, folder: Path) -> Iterator[Row]:
    size = 2e9 * bench.scale
    tiny, tenth, whole = (
        _cases(bench, folder / f"{n}", each) for n, each in enumerate((409_600, size / 10, size))
    )
    peer_start = bench.once(tiny["shard"][1]).seconds
    for task, (command, peer) in whole.items():
        small = bench.once(tenth[task][0])
        peak = bench.once(command).megabytes
        outputs = sorted(bench.out.rename(folder / task).rglob("*.safetensors"), key=os.path.getsize)
        for path in outputs:  # prep drops what it wrote from the page cache, and its own input is in there
            bench.once([sys.executable, "-S", "-c", _SHA256, path])
        start, ours, copy, hashing = bench.best(
            tiny[task][0],
            command,
            bench.copy(*_distinct(outputs)),
            [sys.executable, "-S", "-c", _SHA256, outputs[-1]],
        )
        shutil.rmtree(folder / task)
        theirs = bench.once(peer)
        case, work = f"{task} of {size / 1e9:g} GB", ours.seconds - start.seconds
        shown = f"{work:.2f} s and {start.seconds:.2f} s of start-up"
        beside = f"cp and sync {copy.seconds:.2f} s, sha256 {hashing.seconds:.2f} s"
        yield Row(case, shown, beside, work / max(copy.seconds, hashing.seconds), "× the limit", at_most=1.15)
        beside = (
            f"save_torch_state_dict, {theirs.seconds - peer_start:.2f} s and {peer_start:.2f} s of start-up, "
            f"{theirs.megabytes:.0f} MB"
        )
        yield Row(
            f"{case}, whole process", shown, beside, theirs.seconds / ours.seconds, "× as fast", at_least=1
        )
        beside = f"{small.megabytes:.0f} MB on a tenth of it"
        yield Row(f"{case}, memory", f"{peak:.0f} MB", beside, peak, "MB", at_most=300)
    shutil.rmtree(folder)
    yield from _one_tensor(bench, folder, 2 * size)


def _distinct(paths: Sequence[Path]) -> list[Path]:
    """cp into one folder needs names that differ."""
    return [
        *(path.rename(path.with_name(f"{n}-{path.name}")) for n, path in enumerate(paths[:-1])),
        paths[-1],
    ]


def _one_tensor(bench: Bench, folder: Path, size: float) -> Iterator[Row]:
    _write(
        source := folder / _DESIGN, {"model.weight": size, "vision.weight": 0, "rest": 0}, os.urandom(_NOISE)
    )
    (folder / _LAYER).parent.mkdir()
    os.link(source, folder / _LAYER)
    cases = {
        "shard": [f"input={source}"],
        "merge": [f"input={source}"],
        "split": [f"input={folder}", "variants=bf16"],
    }
    for task, keys in cases.items():
        peak = bench.once(bench.prep(f"task={task}", *keys)).megabytes
        yield Row(
            f"{task} of one {size / 1e9:g} GB tensor, memory", f"{peak:.0f} MB", "", peak, "MB", at_most=300
        )
