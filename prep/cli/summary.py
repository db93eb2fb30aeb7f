"""The summary that a job prints at its end, and its throughput."""

from collections.abc import Sequence
from typing import Any

from prep.core import console
from prep.core.names import some
from prep.core.quantities import show_seconds, show_size
from prep.engine.build import Produced
from prep.engine.manifest import Manifest
from prep.engine.plan import Job
from prep.tasks.task import Task


def shown_out(job: Job) -> str:
    return job.remote.url if job.remote else console.short_path(job.out)


def summary(task: Task[Any], job: Job, produced: Produced, seconds: float) -> str:
    name, out = task.name, shown_out(job)
    if not produced.complete:
        missing = some(map(str, produced.missing_ranks), 20)
        rest = (
            f"Still missing: rank {missing}. The last one completes"
            if missing
            else "Another rank is completing"
        )
        return f"{name}: rank {job.layout.rank} is done after {show_seconds(seconds)}. {rest} {out}."
    files = [entry for manifest in produced.manifests for entry in manifest.files]
    files = sorted(files, key=lambda entry: -entry.bytes) if len(files) > 5 else files
    rows = {"files": some(f"{entry.path} ({show_size(entry.bytes)})" for entry in files)} if files else {}
    rows |= task.figures_of(produced.manifests)
    if produced.built and produced.reused:
        rows["up to date"] = some(manifest.name for manifest in produced.reused)
    done = (
        f"wrote {out} in {show_seconds(seconds)}" if produced.built else f"{out} is up to date, nothing to do"
    )
    tables = [console.tabulated(task.table(each)) for each in produced.manifests] if task.table else []
    return "\n".join([*tables, f"{name}: {done}", console.aligned(rows)]).rstrip()


def throughput(built: Sequence[Manifest], seconds: float) -> dict[str, float]:
    metrics = {"seconds": seconds}
    # The last rank's own time is not the job's: the others' shares came before or beside it.
    shares = [rank["seconds"] for manifest in built for rank in manifest.ranks]
    seconds = max([seconds, *shares])
    if built:
        metrics["bytes_per_second"] = sum(manifest.bytes for manifest in built) / seconds
    if tokens := sum(_tokens(manifest) for manifest in built):
        metrics["tokens_per_second"] = tokens / seconds
    return metrics


def _tokens(manifest: Manifest) -> int:
    return int(manifest.stats.get("tokens") or sum(e.info.get("tokens", 0) for e in manifest.files if e.info))
