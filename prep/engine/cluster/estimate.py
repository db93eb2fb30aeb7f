"""What a dry run says of a job on a cluster, without joining one: its units, bytes and requests."""

import itertools
from collections.abc import Iterator, Sequence

from prep.core import console
from prep.core.quantities import count_of, show_count, show_size
from prep.engine.job import Job, Target
from prep.engine.phases import Map, Plan, Position
from prep.engine.stage import trial_stages

_LISTED_UNITS = 10_000
"""Listing a unit may open a file, so the rest are estimated from their bytes."""
_REQUESTS_PER_JOB, _REQUESTS_PER_FILE, _REQUESTS_PER_UNIT, _BYTES_PER_REQUEST = 60, 10, 2, 4 << 20


def describe_work(job: Job, plan: Plan, targets: Sequence[Target]) -> Iterator[str]:
    inputs = {entry.path: entry.bytes or 0 for target in targets for entry in target.inputs}
    with trial_stages(job, targets) as stages, console.quiet():
        phases = plan.phases_for(stages)
        phase = phases[0]()[0] if phases else Map(tuple)
        if isinstance(phase, Map):
            units = sum(1 for _ in phase.source()) if phase.total is None else phase.total
        else:
            sizes = [unit.source_bytes for unit in itertools.islice(phase.source(Position()), _LISTED_UNITS)]
            units = (
                len(sizes) * phase.source_bytes // max(1, sum(sizes))
                if len(sizes) == _LISTED_UNITS
                else len(sizes)
            )
    size, remote = sum(inputs.values()), [size for path, size in inputs.items() if "://" in path]
    later = " in its first phase" if len(phases) > 1 else ""
    yield f"ray    {count_of(units, 'unit')}{later}, over {show_size(size)} of input"
    requests = _REQUESTS_PER_FILE * len(remote) + _REQUESTS_PER_UNIT * units * bool(remote)
    if job.url:
        requests += _REQUESTS_PER_JOB + size // _BYTES_PER_REQUEST
    if requests:
        yield f"ray    about {show_count(requests)} requests to object stores, if all of it is read"
