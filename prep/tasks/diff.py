"""`task=diff`: says whether two checkpoints hold the same values, and where they differ."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.inputs import (
    INPUT_HELP,
    STATE_HELP,
    STRIP_HELP,
    check_selection,
    label_of,
    open_input,
)
from prep.checkpoints.model import Model
from prep.checkpoints.skeletons import with_heads_alike
from prep.core.errors import InputError, SettingsError
from prep.core.quantities import count_of
from prep.core.secrets import redact
from prep.core.sections import Cell, Table
from prep.core.settings import flag, key, list_of, location_or_hub, number, text
from prep.core.signatures import Signature
from prep.core.untrusted import printable, some
from prep.engine.job import Job
from prep.ggml import model as gguf
from prep.stores.paths import head_of, path_at
from prep.tasks.task import Answer, Query
from prep.tracking.settings import Tracking

_SHOWN = 40
_STATUSES = {
    "only in first": "only in the first",
    "only in second": "only in the second",
    "shape": "of another shape",
    "type": "of types that cannot be compared",
    "NaN": "with NaN",
    "values": "with other values",
    "close": "within the tolerance",
    "equal": "equal",
}


@dataclass(frozen=True)
class DiffSettings:
    input: tuple[str, ...] = key(
        (), list_of(location_or_hub), f"Two checkpoints. {INPUT_HELP} Or a GGUF file."
    )
    tolerance: float = key(0.0, number, "The largest relative error of a tensor that is no difference.")
    json: bool = key(False, flag, "Print JSON alone on stdout, with every tensor.")
    state: str | None = key(None, text, STATE_HELP)
    strip: str | None = key(None, text, STRIP_HELP)


def answer(settings: DiffSettings, job: Job, tracking: Tracking) -> Answer:
    from prep.inspection.diff import AGREEING, compare, tensors_of

    if len(settings.input) != 2:
        raise SettingsError("Name two checkpoints, as in input=a.safetensors,b.safetensors.")
    models = [_open(each, settings, job) for each in settings.input]
    if len(both := [model for model in models if isinstance(model, Model)]) == 2:
        models = [*with_heads_alike(both)]
    if sources := [each for model in models if isinstance(model, Model) for each in model.checkpoints]:
        check_selection(sources, settings.state, settings.strip)
    elif settings.state or settings.strip:
        raise SettingsError("state and strip do not apply to GGUF files.")
    (first, second), notes = tensors_of(models)
    notes += (note for source in sources for note in _reading_notes(source))
    if not (first or second):
        raise InputError("Neither input holds a tensor.")
    if first and second and first.keys().isdisjoint(second):
        notes.append("No name is in both. Tensors are matched by name; strip removes a prefix.")
    tensors = [
        pair.to_json(settings.tolerance) for pair in compare(first, second, settings.tolerance, job.workers)
    ]
    differing = sum(each["status"] not in AGREEING for each in tensors)
    data = {
        "inputs": list(map(redact, settings.input)),
        "tolerance": settings.tolerance,
        "agree": not differing,
        "counts": dict(Counter(each["status"] for each in tensors)),
        "notes": notes,
        "tensors": tensors,
    }
    figures = {"tensors": f"{len(tensors):,}", "different": f"{differing:,}"}
    beyond = f" with tolerance={settings.tolerance:g}" if settings.tolerance else ""
    failure = f"The checkpoints differ in {differing:,} of {len(tensors):,} tensors{beyond}."
    return Answer(data, list(_shown(data)), figures, failure if differing else None)


def _open(location: str, settings: DiffSettings, job: Job) -> Model | gguf.GgufModel:
    if _is_gguf(location):
        return gguf.open_model(location)
    return open_input(location, job, state=settings.state, strip=settings.strip, one_variant=True, parts=True)


def _reading_notes(source: Checkpoint) -> Iterator[str]:
    """Say what was chosen in a trainer's checkpoint, and what was left out."""
    origin, shown = source.origin, printable(source.shown)
    if origin.state:
        yield f"Read from {shown}: {printable(origin.state)}."
    if origin.left_out:
        yield f"Not read from {shown}: {some(origin.left_out)}."
    if origin.part:
        yield origin.part.problem.partition("\n")[0]


def _is_gguf(location: str) -> bool:
    if (path := path_at(location)).is_dir():
        suffixes = {each.suffix for each in path.iterdir()}
        return ".gguf" in suffixes and ".safetensors" not in suffixes
    return path.suffix.lower() == ".gguf" or Signature.GGUF.matches(head_of(path))


def _shown(data: dict[str, Any]) -> Iterator[str | Table]:
    tensors, counts = data["tensors"], data["counts"]
    listed = [each for each in tensors if each["status"] != "equal"]
    if data["agree"] and listed:
        worst = max(listed, key=lambda each: each["relative_error"] or 0)
        yield f"The largest relative error is {worst['relative_error']:.3g}, in {printable(worst['name'])}."
        listed = []
    if listed:
        columns = ["tensor", "difference", "type", "shape", "largest error", "relative error"]
        yield Table("Differences", columns, [_row(each) for each in listed[:_SHOWN]])
    if len(listed) > _SHOWN:
        yield f"  and {len(listed) - _SHOWN:,} more, which json=true lists"
    changes = Counter(" to ".join(each["types"]) for each in tensors if len({*each["types"]} - {None}) > 1)
    if changes:
        yield f"Types changed: {some([f'{change} ({count:,})' for change, count in changes.items()], 10)}."
    yield from data["notes"]
    parts = (f"{counts[status]:,} {words}" for status, words in _STATUSES.items() if status in counts)
    yield f"Compared {count_of(len(tensors), 'tensor')}: {', '.join(parts)}."


def _row(tensor: dict[str, Any]) -> list[Cell]:
    compared = tensor["status"] in ("NaN", "values", "close")
    errors = (tensor[name] for name in ("max_error", "relative_error"))
    return [
        tensor["name"],
        f"{tensor['nan']:,} NaN" if tensor["nan"] else tensor["status"],
        _both(tensor["types"]),
        _both(tensor["shapes"]),
        *(("inf" if error is None else f"{error:.3g}") if compared else None for error in errors),
    ]


def _both(sides: Sequence[Any]) -> str:
    return " to ".join(dict.fromkeys(str(side) for side in sides if side is not None))


TASK = Query(
    name="diff",
    about="Compare the tensors of two checkpoints or GGUF files by value.",
    example="input=model.safetensors,variants/model_int8.safetensors tolerance=0.01",
    settings=DiffSettings,
    label=lambda settings: "-".join(map(label_of, settings.input[:2])),
    answer=answer,
)
