"""What a pipeline ends with: its steps in the terminal, and its report, which is also the record of a release."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from prep.cli.jobs import JobStep, SweepJob, leads_to
from prep.cli.run import Result, shown_out
from prep.core.errors import PrepError
from prep.core.headlines import as_metrics
from prep.core.quantities import show_seconds, show_size
from prep.core.replay import texts_in
from prep.core.secrets import redact
from prep.core.sections import Section, Table
from prep.core.settings import as_plain
from prep.core.untrusted import printable, some
from prep.engine.manifest import Manifest, portable
from prep.tasks.task import Task
from prep.tracking.charts import Flow, FlowBox
from prep.tracking.entries import cut, short_name
from prep.tracking.report import Report, ReportSection

_INPUT_KEYS = {"input", "inputs", "reference", "model", "base_model", "lora", "against", "dedup_against"}
"""With every key that ends in `.path`, these name what a step reads."""
_LINES_IN_BOX = 4
_FIGURES = 6


def path_of(step: JobStep) -> str:
    return shown_out(step.request.job) if isinstance(step.request.task, Task) else ""


def counted(states: Iterable[str]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in Counter(states).items())


def seconds_of(job: SweepJob) -> float:
    return sum(result.ended - result.started for result in job.results)


def metrics_of_steps(job: SweepJob) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for step, result in job.outcomes():
        metrics |= as_metrics(result.headlines, step.name)
    return metrics | {"seconds": seconds_of(job)}


def _figures(result: Result) -> list[str]:
    """Return a step's headline figures, or what a query has in their place."""
    own = [each.text for each in result.headlines if not each.group][:_FIGURES]
    return own or [
        f"{label} {value}" for label, value in result.figures.items() if result.state == "answered"
    ]


def steps_text(job: SweepJob, width: int) -> str:
    rows = [("step" if job.is_pipeline else "job", "status", "result", list[str]())]
    for step, result in job.outcomes():
        rows.append(
            (step.name or job.request.label, result.state, result.cause or path_of(step), _figures(result))
        )
    names, states = (max(len(row[at]) for row in rows) for at in (0, 1))
    folders = max((len(outcome) for _, _, outcome, figures in rows if figures), default=0)
    lines = [f"{len(job.steps):,} steps: {counted(each.state for each in job.results)}"] * (
        len(job.steps) > 1
    )
    for name, state, outcome, figures in rows:
        line = cut(
            f"  {name:<{names}}  {state:<{states}}  {printable(outcome):<{folders * bool(figures)}}", width
        )
        for figure in figures:  # whole ones only, since a cut number misleads
            line += f"  {printable(figure)}" if len(line) + len(figure) + 2 <= width else ""
        lines.append(line.rstrip())
    return "\n".join(lines)


def pipeline_report(title: str, job: SweepJob) -> Report:
    figures = {"steps": counted(each.state for each in job.results), "time": show_seconds(seconds_of(job))}
    errors = [[step.name, result.cause] for step, result in job.outcomes() if result.error]
    steps = [
        [step.name, result.state, "; ".join(_figures(result)), path_of(step)]
        for step, result in job.outcomes()
    ]
    sections: list[ReportSection] = [
        Table("Failures", ["step", "error"], errors),
        flow_of([job]),
        *_release_record(job),
        Table("Warnings", ["step", "artifact", "warning"], list(warnings_of(job))),
        Table("Steps", ["step", "status", "figures", "folder"], steps),
    ]
    return Report(
        title,
        job.swept | figures,
        [each for each in sections if not isinstance(each, Table) or each.rows],
        [],
    )


def _artifacts(job: SweepJob) -> Iterator[tuple[str, Task[object], Manifest]]:
    for step, result in job.outcomes():
        if isinstance(task := step.request.task, Task):
            with contextlib.suppress(PrepError, OSError):  # a later job may have replaced them
                yield from ((step.name or "", task, made) for made in result.manifests())


def warnings_of(job: SweepJob) -> Iterator[tuple[str, str, str]]:
    """Yield the step, the artifact and the text of each warning."""
    return ((step, made.name, each) for step, task, made in _artifacts(job) for each in task.warnings(made))


def _release_record(job: SweepJob) -> Iterator[Section]:
    """Give the variants of a model with their sources, and the evaluations."""
    scores, variants = list[Section](), list[list[str]]()
    for step, task, made in _artifacts(job):
        if made.task == "evaluate":
            scores += (replace(each, title=f"{step}: {each.title}") for each in task.sections(made))
        elif made.task == "convert" and "variant" in made.stats:
            sources = some(portable([made.settings["input"], *made.settings.get("lora", ())]))
            calibration = some(portable((made.settings.get("calibration") or {}).get("path") or []))
            size, readers = show_size(made.bytes), task.figures(made).get("read by", "")
            variants.append([step, made.stats["variant"], size, sources, calibration, readers])
    if variants:
        yield Table(
            "Variants", ["step", "variant", "size", "made from", "calibrated on", "read by"], variants
        )
    yield from scores


def flow_of(jobs: Sequence[SweepJob]) -> Flow:
    """Draw the steps of a pipeline, or of arms that have the same steps, with what each reads."""
    boxes, places = list[FlowBox](), dict[object, int]()
    for index, step in enumerate(jobs[0].steps):
        reads = [places[name] for name in step.reads]
        for key, paths in _outside_inputs(jobs, index).items():
            if paths not in places:
                places[paths] = len(boxes)
                names = paths if len(paths) <= _LINES_IN_BOX else [paths[0], f"and {len(paths) - 1:,} more"]
                boxes.append(FlowBox(key, names, "input"))
            reads.append(places[paths])
        results = [job.results[index] for job in jobs]
        if len(jobs) > 1:
            lines = counted(each.state for each in results).split(", ")
        else:
            lines = [results[0].state, *_figures(results[0])][:_LINES_IN_BOX]
        task, places[step.name] = step.request.task.name, len(boxes)
        title = task if task == step.name else f"{step.name} ({task})"
        needs = [places[name] for name in step.needs if name not in step.reads]
        boxes.append(
            FlowBox(title, lines, "failed" if any(r.failed for r in results) else "step", reads, needs)
        )
    note = "A dashed arrow leads from a step that must succeed first." * any(box.needs for box in boxes)
    return Flow("Data flow", boxes, note)


def _outside_inputs(jobs: Sequence[SweepJob], index: int) -> dict[str, tuple[str, ...]]:
    """Return the paths that a step reads in any job and that no step wrote, by their key."""
    found: dict[str, dict[str, None]] = {}
    for job in jobs:
        for key, value in texts_in(as_plain(job.steps[index].request.settings)):
            is_input = key in _INPUT_KEYS or key.endswith(".path")
            if is_input and not any(leads_to(value, other.request) for other in job.steps[:index]):
                found.setdefault(key.removesuffix(".path"), {})[short_name(portable(redact(value)))] = None
    return {key: tuple(paths) for key, paths in found.items()}
