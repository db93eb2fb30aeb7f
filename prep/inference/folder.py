"""A folder of hidden states: the names of its files, the samples that it is made from, and its summary."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from prep.chat.trainers import INFO, STATE
from prep.core.errors import InputError, InputUnavailable
from prep.core.quantities import show_size
from prep.core.sections import Bars, Figures, Section, Table
from prep.core.untrusted import some
from prep.engine.manifest import WORK, Manifest, manifests_in
from prep.inference.model import default_layers
from prep.stores.files import Input, RemoteFile
from prep.stores.mirror import mirror
from prep.stores.paths import AnyPath, find_file, location_of
from prep.text.files import saved_names
from prep.text.source import SourceFile

STATES = "hidden_states"
"""The name of the artifact, and of the folder among the samples in which the trainer looks for it."""
REQUESTED_ROWS = "rows.json"
"""A work file that records how many rows an unfinished job was asked for."""
_PAYLOAD = re.compile(r"hs_(0|[1-9][0-9]{0,17})\.safetensors")


def payload_name(row: int) -> str:
    return f"hs_{row}.safetensors"


def row_of(name: str) -> int | None:
    """Return the row number in the name of a hidden-states file, or None for any other name."""
    return int(found[1]) if (found := _PAYLOAD.fullmatch(name)) else None


def requested_rows(folder: AnyPath) -> int | None:
    """Return how many rows the unfinished job in a folder was asked for, if there is such a job."""
    try:
        return int((folder / WORK / STATES / REQUESTED_ROWS).read_bytes())
    except (OSError, ValueError):
        return None


def samples_manifest(folder: AnyPath) -> Manifest | None:
    return next((each for each in manifests_in(location_of(folder)) if each.task == "samples"), None)


def data_names(folder: AnyPath) -> list[str] | None:
    """Name the Arrow files of a saved dataset. Return None if the folder is none."""
    if (state := find_file(folder / STATE)) is None:
        return None
    source = SourceFile(state.input, state if isinstance(state, RemoteFile) else None)
    return saved_names(source, (folder / INFO).is_file())


def arrow_files(folder: AnyPath) -> tuple[list[Path], list[Input]]:
    """Return a samples folder's Arrow files, on this machine, and their inputs. The trainer adds other files."""
    if (names := data_names(folder)) is None:
        if not folder.is_dir():
            raise InputUnavailable(
                f"{folder} is not a folder. Set input to one that task=samples or speculators wrote."
            )
        raise InputError(f"{folder} is not a saved dataset: it has no {STATE}. Make one with task=samples.")
    files = {name: file for name in names if (file := find_file(folder / name))}
    manifest = samples_manifest(folder)
    if manifest and (entry := next((e for e in manifest.files if [e.path] == names), None)):
        if entry.matching(files.get(entry.path)) is None:
            raise InputError(
                f"{folder / entry.path} is damaged or missing. Run its task=samples again to repair it."
            )
        inputs = [replace(manifest.as_input(), bytes=entry.bytes, version=entry.sha256)]
    elif missing := next((name for name in names if name not in files), None):
        raise InputUnavailable(f"Cannot read {folder / missing}: No such file or directory.")
    else:
        inputs = [files[name].input for name in names]
    local = folder if isinstance(folder, Path) else mirror(files)
    return [local / name for name in names], inputs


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
    elif out.name != STATES or not (out.parent / STATE).exists():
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
