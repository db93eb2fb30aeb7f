"""`inspect`: works out what a path holds (an artifact, a known file, a model folder or a tree) and shows it."""

import contextlib
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from prep.core.errors import InputError
from prep.core.quantities import show_size
from prep.core.sections import Table
from prep.core.signatures import identify_file
from prep.core.untrusted import printable
from prep.engine.lineage import owner_of
from prep.engine.manifest import SUFFIX, Manifest
from prep.inspection import artifact
from prep.inspection.format import Description, FoundFile, InspectionOf, ReadKeys, reading_manifest
from prep.inspection.formats import FORMATS, format_of
from prep.inspection.tokens import shard_of
from prep.stores.paths import AnyPath, head_of, location_of

log = logging.getLogger(__name__)


def describe(
    location: str | None, keys: ReadKeys, inspection_of: InspectionOf
) -> tuple[Description, Manifest | None]:
    """Describe a file or a folder as valid JSON. Also return the artifact that it is, or is a file of."""
    path = artifact.existing_path(location)
    named = FoundFile(path, named=True, keys=keys)
    try:
        description = (_describe_folder if path.is_dir() else _describe_file)(named, inspection_of)
    except OSError as error:
        raise InputError(printable(f"Cannot read {error.filename or path}: {error.strerror}.")) from None
    manifest = description.get("artifact", description).pop("manifest", None)
    return {"path": str(path)} | _strict_json(description), manifest


def _strict_json(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with strings."""
    if isinstance(value, dict):
        return {name: _strict_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict_json, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _describe_artifact(manifest: Manifest, named: FoundFile, inspection_of: InspectionOf) -> Description:
    with reading_manifest(manifest):
        description = artifact.describe(manifest, inspection_of) | {"manifest": manifest}
        for format in (*inspection_of(manifest.task).formats, *FORMATS.values()):
            if format.describe_artifact:
                description |= format.describe_artifact(replace(named, manifest=manifest))
        return description


def _describe_file(file: FoundFile, inspection_of: InspectionOf) -> Description:
    if file.path.name.endswith(SUFFIX):
        return _describe_artifact(Manifest.read(location_of(file.path)), file, inspection_of)
    manifest, entry = owner_of(location_of(path := shard_of(file.path))) or (None, None)
    format = format_of(file := replace(file, path=path, manifest=manifest, entry=entry), inspection_of)
    if format and format.describe and (description := format.describe(file)) is not None:
        owner = {"artifact": _describe_artifact(manifest, file, inspection_of)} if manifest else {}
        return {"kind": format.name} | description | owner
    if manifest:
        return _describe_artifact(manifest, file, inspection_of)
    what = identify_file(head_of(path)) or "not a kind of file that prep knows"
    raise InputError(
        f"{printable(str(path))} is {what}.\n"
        "inspect reads artifacts, checkpoints, GGUF, f32bin, npy, token files, samples and hidden states."
    )


def _describe_folder(folder: FoundFile, inspection_of: InspectionOf) -> Description:
    root, notes = folder.path, list[str]()
    rows, other_files, own = _scan_tree(root, inspection_of)
    if len(own) == 1:
        return _describe_artifact(own[0], folder, inspection_of) | {
            "artifacts": rows if len(rows) > 1 else []
        }
    names = [] if own else [path.name for path in root.iterdir()]
    # An artifact's train/ or val/ stands for the artifact, if that is where its format describes the content.
    owner = owner_of(location_of(root / min(names))) if names else None
    if owner and any(format.describe_artifact for format in inspection_of(owner[0].task).formats):
        return _describe_artifact(owner[0], folder, inspection_of)
    kinds = {file["path"]: file["kind"] for file in other_files}
    files, folder = {name: kinds.get(str(root / name)) for name in names}, replace(folder, note=notes.append)
    for format in FORMATS.values():
        if format.describe_folder and (description := format.describe_folder(folder, files)):
            return description | ({"artifacts": rows} if rows else {})
    return {"kind": "tree", "artifacts": rows, "other_files": other_files, "notes": notes}


def _scan_tree(
    root: AnyPath, inspection_of: InspectionOf
) -> tuple[list[Description], list[Description], list[Manifest]]:
    """Return a row per artifact or unfinished job, the known files outside any artifact, and the root's manifests."""
    rows, other_files, own, owned = [], [], [], set()
    for folder, names in artifact.walk(root, lambda error: log.warning("Cannot read %s.", error.filename)):
        for name in (name for name in names if name.endswith(SUFFIX)):
            try:
                manifest = Manifest.read(location_of(folder / name))
                rows.append(
                    artifact.summary(manifest, (artifact.file_state(folder, e) for e in manifest.files))
                )
                own += [manifest] * (folder == root)
                owned |= {os.path.join(str(folder), entry.path) for entry in manifest.files}
            except (InputError, OSError):
                rows.append(artifact.listing_row(folder, name.removesuffix(SUFFIX), None, "damaged", None))
        rows += artifact.unfinished_work(folder)
        for path in (folder / name for name in names if os.path.join(str(folder), name) not in owned):
            with contextlib.suppress(OSError):
                if format := format_of(FoundFile(path), inspection_of):
                    other_files.append({"path": str(path), "kind": format.name, "bytes": path.stat().st_size})
    return rows, other_files, own


# For the terminal, long lists are shortened. The JSON output has them in full.

_ROWS, _INPUTS, _CELL, _TEXT, _BAR = 40, 10, 100, 400, 30
_COMMANDS = {
    "rebuild": "rebuild",
    "rebuild_lineage": "rebuild it and the artifacts that it was made from",
    "rebuild_pinned": "rebuild at the hub commit that was read",
}
_OWN_SECTION = {
    *_COMMANDS,
    "tracking",
    "lineage",
    "notes",
    "samples",
    "artifact",
    "masked_samples",
    "distributions",
}
_JSON_ONLY = {"settings", "stats", "fingerprint", "sha256", "folder"}


def display_path(path: str) -> str:
    """Return a path for printing, relative to the working folder if it is inside it."""
    below = (path + os.sep).startswith(os.getcwd() + os.sep)
    return printable(os.path.relpath(path) if below else path)


def format_description(data: Mapping[str, Any]) -> Iterator[str | Table]:
    """Yield the lines and tables that show a description."""
    facts = {
        name: value
        for name, value in data.items()
        if name not in _OWN_SECTION | _JSON_ONLY and value not in (None, [], {}, "")
    }
    tables = {name: rows for name, value in facts.items() if (rows := _rows(value))}
    lines = {_label(name): _cell(name, value) for name, value in facts.items() if name not in tables}
    width = max(map(len, lines), default=0)
    yield from (f"{label:<{width}}  {value}" for label, value in lines.items())
    for name, rows in tables.items():
        hidden = _JSON_ONLY - {"folder"}
        columns = [column for column in rows[0] if column not in hidden]
        limit = len(rows) if name == "artifacts" else _ROWS
        yield f"\n{name.replace('_', ' ')} ({len(rows):,})"
        cells = [[_cell(column, row.get(column)) for column in columns] for row in rows[:limit]]
        yield Table("", list(map(_label, columns)), cells)
        yield from _more(len(rows) - limit, "  ")
    if data.get("kind") == "tree" and not tables:
        yield "\nThere is no artifact here, and no file of a known kind."
    if data.get("samples"):
        yield "\nsamples"
    for sample in data.get("samples", ()):
        text = printable(str(sample.get("text", sample.get("ids"))))
        cut = len(text) > _TEXT or not sample.get("whole", True)
        yield f"  {printable(str(sample.get('split', '-')))} {text[:_TEXT]}{'…' * cut}"
    if "masked_samples" in data:
        yield from _masked_samples(data)
    if run := data.get("tracking"):
        yield "\n" + printable(f"MLflow run {run['run_id']} in the experiment {run.get('experiment')}")
        yield f"  {printable(run['open'])}"
    if data.get("lineage"):
        yield "\nmade from"
        yield from _lineage(data["lineage"], "  ")
    for name, title in _COMMANDS.items():
        if data.get(name):
            yield f"\n{title}\n  {printable(data[name])}"
    yield from (f"\n{printable(note)}" for note in data.get("notes", ()))
    if "artifact" in data:
        yield "\nIt is a file of this artifact:"
        yield from format_description(
            {name: value for name, value in data["artifact"].items() if name != "samples"}
        )


def _label(name: str) -> str:
    return "size" if name == "bytes" else name.replace("_", " ")


def _rows(value: Any) -> Sequence[Mapping[str, Any]]:
    if isinstance(value, dict):
        return [{"key": name, "value": item} for name, item in value.items()]
    return value if isinstance(value, list) and isinstance(value[0], dict) else []


def _cell(name: str, value: Any) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        return show_size(value) if name == "bytes" else f"{value:,}"
    if name in ("path", "folder"):
        return display_path(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value) and name != "shape":
        value = ", ".join(value)
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return printable(text if len(text) <= _CELL or name == "name" else text[:_CELL] + "…")


def _more(count: int, indent: str) -> list[str]:
    return [f"{indent}and {count:,} more; json=true lists all"] * (count > 0)


def _lineage(nodes: Sequence[Mapping[str, Any]], indent: str) -> Iterator[str]:
    # Inputs that are gone, changed or have inputs of their own come first, so that they are not cut.
    ordered = sorted(
        nodes, key=lambda node: node["state"] in ("unchanged", "not checked") and not node.get("inputs")
    )
    for node in ordered[:_INPUTS]:
        facts = [f"task={node['made_by']['task']}" if "made_by" in node else node["role"]]
        facts += [f"commit {node['version']}"] * (node["role"] == "hub")
        facts += [show_size(node["bytes"])] if node["bytes"] is not None else []
        facts += [node["state"]] * (node["state"] != "not checked")
        yield f"{indent}{display_path(node['path'])} ({printable(', '.join(facts))})"
        yield from _lineage(node.get("inputs", ()), indent + "  ")
    yield from _more(len(nodes) - _INPUTS, indent)


def _masked_samples(data: Mapping[str, Any]) -> Iterator[str | Table]:
    """Yield the histograms and the first samples. Brackets, unlike colours, survive a pipe."""
    for each in data["distributions"]:
        most = max(each["counts"].values())
        rows = [[label, count, "█" * -(-_BAR * count // most)] for label, count in each["counts"].items()]
        yield ""
        yield Table("", [each["title"].lower(), each["of"], ""], rows)
    yield "\nfirst samples: what stands between ⟦ and ⟧ is trained on"
    for sample in data["masked_samples"]:
        text = "".join(f"⟦{text}⟧" if trained else text for text, trained in sample["spans"])
        yield f"\n  {printable(sample['caption'])}"
        yield from (f"  │ {printable(line)}" for line in text.split("\n"))
