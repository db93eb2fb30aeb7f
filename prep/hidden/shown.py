"""Samples and hidden states as people see them: the summary's figures and the report's sections."""

from prep.core.manifest import Manifest
from prep.core.sections import Bars, Figures, Passage, Passages, Section, Table, doubling_bars
from prep.core.units import show_size
from prep.text.shown import bad_rows, rows_figure


def samples_figures(manifest: Manifest) -> Figures:
    stats = manifest.stats
    return {
        "samples": f"{stats['samples']:,}",
        "tokens": f"{stats['tokens']:,}, of which {stats['learnt_tokens']:,} are learnt",
        "at max_length": f"{stats['truncated']:,} cut short, {stats['dropped']:,} dropped",
        "rows": rows_figure(stats),
    }


def samples_sections(manifest: Manifest) -> list[Section]:
    stats = manifest.stats
    passages = [
        Passage(f"sample {number}", [(context, False), (learnt, True)])
        for number, (context, learnt) in enumerate(stats["first_samples"])
    ]
    return [
        Passages("First samples", passages, "The highlighted tokens are learnt: their loss mask is 1."),
        doubling_bars("Sample lengths", stats["lengths"], "tokens", "samples"),
        *bad_rows(stats),
    ]


def states_figures(manifest: Manifest) -> Figures:
    stats = manifest.stats
    found = {
        "rows": f"{stats['rows']:,}, with {stats['tokens']:,} tokens in {show_size(manifest.bytes)}",
        "layers": f"{stats['layers']} of {stats['model']}, as {stats['dtype']}",
    }
    if stats["adopted"] or stats["redone"]:
        found["files found"] = f"{stats['adopted']:,} adopted, {stats['redone']:,} redone"
    return found


def states_sections(manifest: Manifest) -> list[Section]:
    stats = manifest.stats
    layers, note = [f"layer {layer}" for layer in stats["layers"]], "Over the first tokens of the first row."
    slots = [[layer, slot["rms"], slot["peak"]] for layer, slot in zip(layers, stats["slots"], strict=True)]
    found: list[Section] = [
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
    return found + [Table("Bad files that were redone", ["row", "cause"], stats["redone_rows"])] * bool(
        stats["redone"]
    )
