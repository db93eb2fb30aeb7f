"""Summarises all jobs of a sweep or a pipeline: for the terminal, and in the parent run's report."""

import contextlib
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence

from prep.cli.jobs import SweepJob
from prep.cli.result import Result
from prep.cli.steps import Step
from prep.cli.summary import shown_out
from prep.core.errors import PrepError
from prep.core.names import printable
from prep.core.sections import Bars, Section, Table
from prep.tasks.task import Task
from prep.tracking.entries import metrics_of
from prep.tracking.report import Report

ROWS = 16
"""With the lines around them, this many rows fit a terminal of 24 lines."""
_PLOTS = 8
_FIGURES = 2


def summary(jobs: Sequence[SweepJob]) -> str:
    """Return a table that fits the terminal, with failures first. One short pipeline keeps its steps' order."""
    rows = list(_rows(jobs))
    if len(jobs) > 1 or len(rows) > ROWS:
        rows.sort(key=lambda row: (row[2].error is None, not row[2].failed))
    cells = [("job", "status", "result", "")]
    for name, step, result in rows[:ROWS]:
        cells.append(
            (printable(name), result.state, printable(_cause(result) or _path(step)), _figures(result))
        )
    columns = max(shutil.get_terminal_size().columns, 40)
    names, states = (max(len(row[at]) for row in cells) for at in (0, 1))
    names = min(names, columns // 2)
    lines = []
    for name, state, outcome, figures in cells:
        line = f"  {_cut_middle(name, names):<{names}}  {state:<{states}}  {outcome}"
        for figure in filter(None, figures.split("; ")):  # whole ones only, since a cut number misleads
            line += f"  {figure}" if len(line) + len(figure) + 2 <= columns else ""
        lines.append(_cut(line, columns))
    if len(rows) > ROWS:
        lines.append(_cut(f"  and {len(rows) - ROWS:,} more: {_counts(rows[ROWS:])}", columns))
    title = [_cut(f"{len(rows):,} {'steps' if jobs[0].is_pipeline else 'jobs'}: {_counts(rows)}", columns)]
    return "\n".join(title * (len(rows) > 1) + lines)


def progress_line(job: SweepJob, index: int) -> str:
    """Describe a step that has just ended."""
    step, result = job.steps[index], job.results[index]
    return (
        " ".join(filter(None, [job.name, step.name]))
        + f": {result.state} {_path(step) * result.done}".rstrip()
    )


def _counts(rows: Sequence[tuple[str, Step, Result]]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in Counter(row[2].state for row in rows).items())


def _cut(text: str, width: int) -> str:
    return text.rstrip() if len(text.rstrip()) <= width else f"{text[: width - 3]}..."


def _cut_middle(text: str, width: int) -> str:
    """Shorten a job's name, and keep its end, where names usually differ."""
    return text if len(text) <= width else f"{text[: width // 3]}...{text[width // 3 + 3 - width :]}"


def _cause(result: Result) -> str:
    return (result.error or "").partition("\n")[0]


def _figures(result: Result) -> str:
    return "; ".join([f"{label} {value}" for label, value in result.figures.items()][:_FIGURES])


def _path(step: Step) -> str:
    return shown_out(step.request.job) if isinstance(step.request.task, Task) else ""


def _table(jobs: Sequence[SweepJob]) -> Table:
    rows = [[name, r.state, _cause(r) or _figures(r), _path(step)] for name, step, r in _rows(jobs)]
    return Table("Jobs", ["job", "status", "figures", "path"], rows)


def report(jobs: Sequence[SweepJob], is_sweep: bool) -> Report:
    rows = list(_rows(jobs))
    states = [result.state for _, _, result in rows]
    numbers = {name: _numbers(result) for name, _, result in rows if result.done}
    plots: list[Section] = []
    for metric in dict.fromkeys(metric for each in numbers.values() for metric in each):
        having = {name: each[metric] for name, each in numbers.items() if metric in each}
        if len(set(having.values())) > 1:
            plots.append(
                Bars(metric.replace("_", " ").replace(".", " "), list(having), list(having.values()))
            )
    title = f"{'sweep' if is_sweep else 'pipeline'}: {jobs[0].request.task.name if is_sweep else jobs[0].request.label}"
    return Report(
        title,
        {state: str(states.count(state)) for state in dict.fromkeys(states)},
        [_table(jobs), *plots[:_PLOTS]],
        [],
    )


def _rows(jobs: Sequence[SweepJob]) -> Iterator[tuple[str, Step, Result]]:
    for job in jobs:
        for step, result in zip(job.steps, job.results, strict=True):
            yield (
                " ".join(filter(None, [job.name * (len(jobs) > 1), step.name])) or job.request.label,
                step,
                result,
            )


def _numbers(result: Result) -> dict[str, float]:
    with contextlib.suppress(PrepError, OSError):
        manifests = result.manifests()
        size = {"megabytes": sum(each.bytes for each in manifests) / 1e6} if manifests else {}
        own = metrics_of([each for each in manifests if each.stats], {})
        return (
            size
            | {
                name: value
                for name, value in result.metrics.items()
                if name == "seconds" and result.state == "built"
            }
            | own
        )
    return {}
