"""int8_convrot beside convert-to-quant, the memory that one huge tensor takes, and two ranks beside one."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks.measure import Bench, Row
from benchmarks.ranks import two_ranks
from prep.checkpoints.header import Spec, encode_header
from prep.checkpoints.names import shard_names

WIDTH = 4096
LAYER_BYTES = 2 * WIDTH * WIDTH
PEER_SHARE = 8


def rows(bench: Bench) -> Iterator[Row]:
    layers = max(2, round(2e9 * bench.scale / LAYER_BYTES + 0.49))
    fewer = min(layers, max(6, layers // PEER_SHARE))  # with fewer, the noise in their start-up decides
    large, small = _source(bench, "large", [WIDTH] * layers), _source(bench, "small", [WIDTH] * fewer)
    tiny, kept = _source(bench, "tiny", [256]), bench.work / "convert-to-quant.safetensors"

    def ours(source: Path, variants: str = "int8_convrot") -> Sequence[str | Path]:
        return bench.prep("task=convert", f"input={source}", f"variants={variants}")

    def theirs(source: Path) -> Sequence[str | Path]:
        return bench.peer("convert_to_quant_cli", source, kept)

    their_start, start, peer, disk, whole = bench.best(
        theirs(tiny),
        ours(tiny),
        theirs(small),
        bench.write(layers * LAYER_BYTES // 2),
        ours(large),
    )
    errors = [_error(large, path) for path in (bench.out / "model_int8_convrot.safetensors", kept)]
    kept.unlink()
    # Their start-up is counted once, as it would be on the large file.
    peer_seconds = their_start.seconds + (peer.seconds - their_start.seconds) * layers / fewer
    size, their_size = (f"{count * LAYER_BYTES / 1e9:.2g} GB" for count in (layers, fewer))
    case, shown = f"int8_convrot of {size}", f"{whole.seconds:.1f} s"
    yield Row(
        case,
        f"{shown}, {start.seconds:.1f} s of it start-up",
        f"convert-to-quant, {peer_seconds:.0f} s by its rate on {their_size} "
        f"({peer.seconds:.1f} s, {their_start.seconds:.1f} s of it start-up)",
        peer_seconds / whole.seconds,
        "× as fast",
        at_least=35,
    )
    beside = f"write and sync of its output, {disk.seconds:.1f} s"
    yield Row(case, shown, beside, whole.seconds / disk.seconds, "× the time", at_most=1.5)
    for variant in "int8", "fp8":
        floor, timed = bench.best(bench.write(layers * LAYER_BYTES // 2), ours(large, variant))
        beside = f"write and sync of its output, {floor.seconds:.1f} s"
        ratio = timed.seconds / floor.seconds
        yield Row(f"{variant} of {size}", f"{timed.seconds:.1f} s", beside, ratio, "× the time", at_most=1.5)
    yield Row(
        "int8_convrot, relative error of the first layer",
        f"{errors[0]:.4%}",
        f"convert-to-quant, {errors[1]:.4%}",
        round(errors[0] / errors[1], 4),  # the last digits are float32's rounding
        "× the error",
        at_most=1,
    )
    yield Row(
        f"int8_convrot of {size}, memory", f"{whole.megabytes:.0f} MB", "", whole.megabytes, "MB", at_most=300
    )
    huge = bench.once(
        ours(_source(bench, "huge", [round(4e9 * bench.scale / 2 / WIDTH)]), "[bf16,int8_convrot]")
    )
    case = f"bf16 and int8_convrot of one {4 * bench.scale:g} GB tensor, memory"
    yield Row(case, f"{huge.megabytes:.0f} MB", "", huge.megabytes, "MB", at_most=300)
    shards = _source(bench, "shards", [WIDTH] * 4 * layers, files=8).parent
    size = f"shard_size={layers * LAYER_BYTES // 16}B"
    yield from two_ranks(bench, "convert", f"input={shards}", "variants=[int8_convrot,nvfp4]", size)
    for row in two_ranks(bench, "convert", f"input={shards}", "variants=[int8_convrot,nvfp4]"):
        yield replace(row, case=f"{row.case}, into one file")


@functools.cache
def _layer() -> bytes:
    values = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / 50
    return values.astype(ml_dtypes.bfloat16).tobytes()


def _source(bench: Bench, name: str, heights: Sequence[int], files: int = 1) -> Path:
    """Every layer repeats the same random rows, from which neither tool can gain."""
    specs = [Spec(f"blocks.{n}.mlp.weight", "BF16", (height, WIDTH)) for n, height in enumerate(heights)]

    def build(folder: Path) -> None:
        for number, name in enumerate(shard_names("model", files) if files > 1 else ["model.safetensors"]):
            own = specs[len(specs) * number // files : len(specs) * (number + 1) // files]
            with open(folder / name, "wb") as file:
                file.write(encode_header(own, {}))
                for spec in own:
                    for at in range(0, spec.bytes, LAYER_BYTES):
                        file.write(_layer()[: spec.bytes - at])

    return bench.built(f"convert-{name}-{sum(heights)}", build) / "model.safetensors"


def _error(source: Path, output: Path) -> float:
    """As comfy-kitchen decodes it."""
    from comfy_kitchen.backends.eager.quantization import dequantize_int8_convrot_weight
    from safetensors import safe_open

    name = "blocks.0.mlp.weight"
    with safe_open(source, "pt") as before, safe_open(output, "pt") as after:
        weight = before.get_tensor(name).double()
        decoded = dequantize_int8_convrot_weight(
            after.get_tensor(name), after.get_tensor(f"{name}_scale"), 256
        )
    return float((decoded.double() - weight).norm() / weight.norm())
