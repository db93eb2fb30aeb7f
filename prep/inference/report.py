"""The summary figures and report sections of the samples and hidden_states tasks."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from prep.core.names import some
from prep.core.quantities import show_size
from prep.core.sections import Bars, Figures, Passage, Passages, Section, Table, doubling_bars
from prep.engine.manifest import Manifest
from prep.inference.folder import STATE
from prep.inference.model import default_layers
from prep.text.report import bad_rows, rows_figure


def samples_figures(manifest: Manifest) -> Figures:
    stats = manifest.stats
    return {
        "samples": f"{stats['samples']:,}",
        "tokens": f"{stats['tokens']:,}, of which {stats['learnt_tokens']:,} are trained on",
        "at max_length": f"{stats['truncated']:,} cut short, {stats['dropped']:,} dropped",
        "rows": rows_figure(stats),
        **stats.get("choices", {}),
    }


def samples_sections(manifest: Manifest) -> list[Section]:
    stats = manifest.stats
    passages = [
        Passage(f"sample {number}", [(context, False), (trained, True)])
        for number, (context, trained) in enumerate(stats["first_samples"])
    ]
    return [
        Passages("First samples", passages, "The highlighted tokens are trained on: their loss mask is 1."),
        doubling_bars("Sample lengths", stats["lengths"], "tokens", "samples"),
        *bad_rows(stats),
    ]


def states_figures(manifest: Manifest) -> Figures:
    stats = manifest.stats
    result = {
        "rows": f"{stats['rows']:,}, with {stats['tokens']:,} tokens in {show_size(manifest.bytes)}",
        "layers": f"{stats['layers']} of {stats['model']}, as {stats['dtype']}",
    }
    settings = manifest.settings
    if flags := trainer_flags(stats["layers"], settings["fp8"], None if manifest.url else manifest.folder):
        result["train with"] = flags
    if sources := stats.get("sources"):
        result["computed by"] = some(sources, 3)
    if stats["adopted"] or stats["redone"]:
        result["files found"] = f"{stats['adopted']:,} adopted, {stats['redone']:,} redone"
    return result


def trainer_flags(layers: Sequence[int], fp8: bool, out: Path | None) -> str:
    """Return the flags without which the speculators trainer would misread these files or not find them.

    `out` is None for a store, which the trainer cannot read.
    """
    *inner, last = layers
    flags = ["--target-layer-ids", *map(str, inner)] if inner and inner != default_layers(last) else []
    flags += ["--hidden-states-backend", "fp8"] if fp8 else []
    if out is None:
        flags += ["--hidden-states-path", "LOCAL_COPY_OF_OUT"]
    elif out.name != "hidden_states" or not (out.parent / STATE).exists():
        flags += ["--hidden-states-path", str(out)]
    return shlex.join(flags)


def states_warnings(manifest: Manifest) -> Iterator[str]:
    stats = manifest.stats
    if stats["rows"] < stats.get("sample_rows", 0):
        yield (
            f"Only {stats['rows']:,} of the {stats['sample_rows']:,} samples have states. The trainer takes its "
            "validation rows from the end, and will find no files for them. For a small trial, give "
            "max_samples to task=samples."
        )
    if len(stats["layers"]) == 1:
        yield "Only the last layer is stored, and an EAGLE-3 draft needs at least one more."


def states_sections(manifest: Manifest) -> list[Section]:
    stats = manifest.stats
    layers, note = [f"layer {layer}" for layer in stats["layers"]], "Over the first tokens of the first row."
    slots = [[layer, slot["rms"], slot["peak"]] for layer, slot in zip(layers, stats["slots"], strict=True)]
    result: list[Section] = [
        Bars(
            "Size of the residual stream",
            layers,
            [slot["rms"] for slot in stats["slots"]],
            "",
            "median RMS of a token",
            note,
        ),
        Table("Slots", ["slot", "median RMS", "largest magnitude"], slots, note),
    ]
    return result + [Table("Bad files that were redone", ["row", "cause"], stats["redone_rows"])] * bool(
        stats["redone"]
    )
