"""`task=verify`: checks the hashes and the content of everything under a path."""

import functools
import os

from prep.core.quantities import count_of, show_seconds, show_size
from prep.core.untrusted import printable
from prep.engine.job import Job
from prep.engine.lineage import Revisions
from prep.tasks import revisions_of, task_named
from prep.tasks.inspect import VerifySettings, inspection_of
from prep.tasks.task import Answer, Query
from prep.tracking.settings import Tracking


def answer(settings: VerifySettings, job: Job, tracking: Tracking) -> Answer:
    from prep.inspection.artifact import known_faults
    from prep.inspection.describe import display_path
    from prep.inspection.verify import verify

    tasks: set[str] = set()

    def revisions(task: str) -> Revisions:
        tasks.add(task)
        return revisions_of(task)

    known = functools.partial(known_faults, revisions_of=revisions)
    data = verify(settings.input, settings.read_keys(), job.workers, functools.cache(inspection_of), known)
    data["notes"] += [
        f"task={name} is not installed, or cannot be loaded, so its known faults were not checked. "
        "Install it, or add plugins=package.module:TASK."
        for name in sorted(tasks)
        if task_named(name) is None
    ]
    faults, size = data["faults"], show_size(data["bytes"])
    lines = [f"{display_path(each['path'])}: {printable(each['fault'])}" for each in faults]
    lines += [
        f"{display_path(work['folder'])}: {printable(work['name'])} is {work['state']}, "
        f"with {show_size(work['bytes'])} of work"
        for work in data["unfinished"]
    ]
    lines += map(printable, data["notes"])
    if unlisted := data["files_without_manifest"]:
        lines.append(f"No hash is recorded for {count_of(unlisted, 'file')}: only the content was checked.")
    lines.append(
        f"Checked {count_of(data['artifacts'], 'artifact')}, {count_of(data['files'], 'file')}, {size} "
        f"in {show_seconds(data['seconds'])}: {count_of(len(faults), 'fault') if faults else 'no faults'}."
    )
    figures = {name: f"{data[name]:,}" for name in ("artifacts", "files")}
    failure = (
        f"{count_of(len({each['path'] for each in faults}), 'file')} failed verification. "
        "To repair an artifact, delete its bad files and run the command that task=inspect prints."
    )
    return Answer(
        data, lines, figures | {"size": size, "faults": f"{len(faults):,}"}, failure if faults else None
    )


TASK = Query(
    name="verify",
    about="Check the hashes and the content of everything under a folder.",
    example="input=outputs",
    settings=VerifySettings,
    label=lambda settings: os.path.basename(settings.input or ""),
    answer=answer,
)
