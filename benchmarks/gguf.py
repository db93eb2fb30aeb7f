"""`gguf_extract` on SmolLM2 as llama.cpp quantises it, beside a plain script on the gguf package."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Bench, Command, Row, Timing
from prep.ggml.model import open_model
from tests import llama_cpp
from tests.gguf_made import Raw, vocabulary, write_gguf

_ROW = 4096


def rows(bench: Bench) -> Iterator[Row]:
    folder = bench.built("gguf", lambda folder: _build(folder, bench.scale))

    def extract(name: str, *keys: str) -> Command:
        return bench.prep("task=gguf_extract", f"input={folder / name}.gguf", *keys)

    def beside_script(case: str, name: str, pattern: str, goal: float) -> Row:
        script = bench.peer("plain_gguf", folder / f"{name}.gguf", pattern, bench.out)
        theirs, ours = bench.best(script, extract(name, f"patterns={pattern}"))
        beside, ratio = f"plain gguf script, {_time(theirs)}", theirs.seconds / ours.seconds
        return Row(case, _time(ours), beside, ratio, "× as fast", at_least=goal)

    yield beside_script("all of SmolLM2-135M at Q4_K_M, with stats", "smollm2", "weight", 5)
    yield beside_script("one tensor behind a 150k vocabulary", "vocabulary", "blk.0.ffn_gate", 8)

    peak = bench.once(extract("tensor", "tensors=all", "workers=64")).megabytes
    case = f"a tensor of {2 * bench.scale:g} GB as float32, 64 workers, memory"
    yield Row(case, f"{peak:.0f} MB", "", peak, "MB", at_most=300)

    size = sum(4 * tensor.size for tensor in open_model(str(folder / "large.gguf")).tensors)
    disk, ours = bench.best(bench.write(size), extract("large", "tensors=all"))
    shutil.rmtree(bench.out)
    case = f"all of a Q4_K_M model of {bench.scale:g} GB"
    beside = f"write and sync of {size / 1e9:.1f} GB, {_time(disk)}"
    yield Row(case, _time(ours), beside, ours.seconds / disk.seconds, "× the time", at_most=2)


def _time(timing: Timing) -> str:
    return f"{timing.seconds:.2f} s"


def _build(folder: Path, scale: float) -> None:
    """SmolLM2 and the vocabulary keep their size at any scale."""
    source = llama_cpp.write_smollm2(folder / "bf16.gguf")
    llama_cpp.tool("quantize", source, folder / "smollm2.gguf", "Q4_K_M")
    source.unlink()
    real = {tensor.type_name: tensor for tensor in open_model(str(folder / "smollm2.gguf")).tensors}

    def repeated(type_name: str, rows: int) -> Raw:
        tensor = real[type_name]
        blocks, size = tensor.file.read(tensor.start, tensor.bytes), rows * _ROW * tensor.bytes // tensor.size
        return Raw((_ROW, rows), tensor.type_id, (blocks * (size // len(blocks) + 1))[:size])

    write_gguf(
        folder / "vocabulary.gguf", {"blk.0.ffn_gate.weight": repeated("Q4_K", 1024)}, vocabulary(150_000)
    )
    write_gguf(folder / "tensor.gguf", {"token_embd.weight": repeated("Q6_K", round(5e8 * scale / _ROW))})
    # Q4_K with a fifth of Q6_K. SmolLM2's other types only stand in for these where its rows are too short.
    cycle = [repeated("Q4_K", _ROW)] * 4 + [repeated("Q6_K", _ROW)]
    count = max(1, round(1e9 * scale * len(cycle) / sum(len(tensor.data) for tensor in cycle)))
    write_gguf(folder / "large.gguf", {f"blk.{n}.ffn_up.weight": cycle[n % len(cycle)] for n in range(count)})
