"""`task=merge`: shards, or several checkpoints, as one file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prep.checkpoints import shown
from prep.checkpoints.checkpoint import SUFFIX
from prep.checkpoints.copying import copied_file
from prep.checkpoints.joining import Member, join
from prep.checkpoints.splitting import REST
from prep.core.errors import InputError
from prep.core.patterns import parse_pattern
from prep.core.plan import Job, Plan
from prep.core.settings import key, list_of, location_or_hub, one_of, parse_settings, text
from prep.tasks.checkpoint_files import INPUT_HELP, companions_of, copy_plan, file_stem, label_of, open_input
from prep.tasks.task import Task

_CASTS = {
    spelling: dtype
    for dtype, spellings in {
        "BF16": "bf16 bfloat16",
        "F16": "f16 fp16 float16",
        "F32": "f32 fp32 float32",
    }.items()
    for spelling in spellings.split()
}


@dataclass(frozen=True)
class Source:
    path: str | None = key(None, location_or_hub, INPUT_HELP)
    prefix: str = key("", str, "Put before each name.")
    strip: str = key("", str, "Taken off the start of each name first.")
    include: tuple[str, ...] = key((), list_of(parse_pattern), "Take only the tensors that match.")
    exclude: tuple[str, ...] = key((), list_of(parse_pattern), "Leave the tensors that match.")
    cast: str | None = key(None, lambda value: _CASTS[one_of(*_CASTS)(text(value).lower())], "A float type.")


def _source(value: Any) -> Source:
    return parse_settings(Source, value if isinstance(value, Mapping) else {"path": value})


@dataclass(frozen=True)
class Settings:
    input: tuple[Source, ...] = key(
        (),
        list_of(_source),
        f"{INPUT_HELP} Or a list, whose items may be {{path, prefix, strip, include, exclude, cast}}.",
    )
    name: str | None = key(
        None, file_stem, "The output's stem. By default the input's, or `merged` for several."
    )


def plan(settings: Settings, job: Job) -> Plan:
    members = [
        Member(open_input(each.path, job), each.prefix, each.strip, each.include, each.exclude, each.cast)
        for each in settings.input or [Source()]
    ]
    copies, metadata = join(members)
    if not copies:
        raise InputError("The inputs, as filtered, hold no tensors.")
    sources = [member.checkpoint for member in members]
    main = next((source for source in sources if source.companions), sources[0])
    # A remainder's folder, joined with the shared file, gets back the name that its loader looks for.
    several = main.stem.removesuffix(REST) if main.companions else "merged"
    name = settings.name or (main.stem if len(sources) == 1 else several)
    inputs = [entry for source in sources for entry in source.inputs()]
    return copy_plan(
        name, settings, inputs, [copied_file(name + SUFFIX, copies, metadata)], companions_of(main, job), {}
    )


TASK = Task(
    name="merge",
    about="Join shards, or several checkpoints, into one safetensors file.",
    example="input=sharded/model.safetensors.index.json out=merged",
    settings=Settings,
    label=lambda settings: settings.name or "-".join(label_of(each.path) for each in settings.input[:2]),
    plan=plan,
    figures=shown.figures,
    sections=shown.sections,
)
