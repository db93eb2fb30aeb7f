"""`task=gguf_extract`: chosen tensors of a GGUF file as float32, one file each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prep.core.claim import pinned_commits
from prep.core.errors import SettingsError
from prep.core.layout import Layout
from prep.core.names import printable
from prep.core.patterns import parse_pattern
from prep.core.plan import Job, Outcome, Plan, Target
from prep.core.settings import Role, key, list_of, location, one_of
from prep.core.stage import Stage
from prep.core.units import show_size
from prep.ggml import shown
from prep.ggml.model import open_model
from prep.ggml.selection import file_names, select
from prep.tasks.task import Task

_PATTERNS = list_of(parse_pattern)


@dataclass(frozen=True)
class Settings:
    input: str | None = key(None, location, "A GGUF file, any part of a split set, a URL or an hf:// path.")
    patterns: tuple[str, ...] = key(
        (), _PATTERNS, "A part of a name, a glob on all of it, or re:REGEX.", Role.SELECTION
    )
    exclude: tuple[str, ...] = key((), _PATTERNS, "Patterns of tensors to leave out.", Role.SELECTION)
    save_as: str = key("f32bin", one_of("f32bin", "npy"), "`f32bin`, or `npy`, which keeps the true shapes.")


def plan(settings: Settings, job: Job) -> Plan:
    if not settings.input:
        raise SettingsError("Say what to read, as in input=model.gguf.")
    model = open_model(settings.input, pinned_commits(job.out))
    chosen = select(model.tensors, settings.patterns, settings.exclude, settings.input)
    names = file_names(model.tensors, f".{settings.save_as}")
    files, size = [names[tensor.name] for tensor in chosen], sum(4 * tensor.size for tensor in chosen)
    target = Target(settings.save_as, settings, model.inputs, files, size=size, additive=True)

    def share(stages: Sequence[Stage], layout: Layout) -> None:
        from prep.ggml.extract import extract

        extract(stages[0], model, chosen[layout.rank :: layout.world_size], names)

    def finish(stages: Sequence[Stage]) -> list[Outcome]:
        from prep.ggml.extract import extract

        [stage] = stages
        wanted = {*files, *stage.recorded()}  # what earlier requests asked for stays
        tensors = [tensor for tensor in model.tensors if names[tensor.name] in wanted]
        extract(stage, model, tensors, names)
        entries = [entry for tensor in tensors if (entry := stage.finished(names[tensor.name]))]
        totals = {name: sum(e.info[name] for e in entries if e.info) for name in ("values", "non_finite")}
        return [Outcome(entries, {"tensors": len(entries), **totals})]

    def describe() -> Iterator[str]:
        for tensor in chosen:
            what = f"{printable(tensor.name)} {list(model.shape(tensor))} {tensor.type_name}"
            yield f"tensor {what}, {show_size(tensor.bytes)}, as {names[tensor.name]}"

    return Plan([target], finish, share, describe, ("gguf", "numpy"))


TASK = Task(
    name="gguf_extract",
    about="Decode chosen tensors of a GGUF file to float32 files.",
    example="input=model.gguf patterns=blk.0.ffn_gate,attn_q out=weights",
    settings=Settings,
    label=lambda settings: (settings.input or "").partition("?")[0].rpartition("/")[2].removesuffix(".gguf"),
    plan=plan,
    figures=shown.figures,
    sections=shown.sections,
    table=shown.table,
)
