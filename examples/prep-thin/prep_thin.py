"""`task=thin`: keeps every n-th line of some files."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from prep.api import (
    Input,
    InputError,
    Job,
    Map,
    Plan,
    SettingsError,
    Stage,
    Target,
    Task,
    Unit,
    key,
    list_of,
    location,
    positive,
)


@dataclass(frozen=True)
class Settings:
    input: tuple[str, ...] = key((), list_of(location), "Files of lines, such as JSON Lines.")
    every: int = key(10, positive, "Keep one line in this many.")


def plan(settings: Settings, job: Job) -> Plan:
    """Check the request and describe the work. It also runs for dry runs and reruns, so it writes nothing."""
    sources = [Path(each) for each in settings.input]
    names = [source.name for source in sources]
    if not sources:
        raise SettingsError("Say what to read, as in input=my/chats.jsonl.")
    if len(set(names)) < len(names):
        raise SettingsError("Two inputs have the same file name, so their outputs would too.")
    for source in sources:
        if source.is_dir():
            raise InputError(f"{source} is a folder. Name the files in it.")

    def thin(stage: Stage, source: Path) -> dict[str, int]:
        file, kept = stage.create(source.name), 0
        with source.open("rb") as lines:
            for line in itertools.islice(lines, 0, None, settings.every):
                file.write(line)
                kept += 1
        stage.keep(file, {"dataset": True})  # a later step may read this folder as its dataset
        return {"lines": kept}

    target = Target("thin", settings, [Input.of_file(source) for source in sources], files=names)
    units = Map(lambda: (Unit(source.name, source) for source in sources), thin, total=len(sources))
    return Plan([target], units=units)


TASK = Task(
    name="thin",
    about="Keep every n-th line of some files.",
    example="input=my/chats.jsonl every=2 out=data/thin",
    settings=Settings,
    label=lambda settings: "-".join(Path(each).stem for each in settings.input[:2]),
    plan=plan,
)
