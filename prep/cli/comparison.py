"""What a sweep ends with: one row for each arm, with its swept values and its headline figures, and charts of them."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from prep.cli.jobs import SweepJob
from prep.cli.run import combined
from prep.cli.steps_summary import counted, flow_of, path_of, warnings_of
from prep.core.errors import SettingsError
from prep.core.headlines import Headline
from prep.core.quantities import count_of, parse_count, parse_size, show_seconds
from prep.core.sections import Bars
from prep.core.untrusted import printable, some
from prep.tracking.charts import COLOURS, DASHES, ChartGrid, Curve, Curves, GridColumn
from prep.tracking.entries import cut
from prep.tracking.report import Report, ReportSection

_PRINTED_ARMS = 100
_PRINTED_FAILURES = 8
_PLOTTED_FIGURES = 8
_PLOTTED_KEYS = 3
_LONG_VALUE = 24
_ABSENT = "–"
_Messages = dict[tuple[str, str], list[int]]
"""The arms that have each error or warning, by its step and its text."""


@dataclass(frozen=True)
class _Figure:
    """One headline figure in every arm. An arm that failed or has no such figure has None."""

    step: str
    sample: Headline
    arms: list[Headline | None]

    @property
    def title(self) -> str:
        return f"{self.step}: {self.sample.heading}".removeprefix(": ")

    @property
    def values(self) -> set[float]:
        return {each.value for each in self.arms if each}

    def column(self) -> GridColumn:
        cells = [each.shown if each else _ABSENT for each in self.arms]
        return GridColumn(self.sample.heading, cells, self.step, is_number=True)


class ArmComparison:
    def __init__(self, jobs: Sequence[SweepJob]) -> None:
        self._jobs, self._states = jobs, [combined(job.results).state for job in jobs]
        names = dict.fromkeys(name for job in jobs for name in job.swept)
        self._keys = {name: _trimmed([job.swept.get(name, _ABSENT) for job in jobs]) for name in names}
        self._keys = self._keys or {"arm": [str(number) for number in range(len(jobs))]}
        figures: dict[tuple[str, str, str], _Figure] = {}
        answers = defaultdict[tuple[str, str], list[str]](lambda: [_ABSENT] * len(jobs))
        for at, job in enumerate(jobs):
            for step, result in job.outcomes():
                for each in result.headlines:
                    if (key := (step.name or "", each.group, each.name)) not in figures:
                        figures[key] = _Figure(key[0], each, [None] * len(jobs))
                    figures[key].arms[at] = each
                for label, text in () if result.manifest_paths else result.figures.items():
                    answers[step.name or "", label][at] = text
        steps = list(dict.fromkeys(step.name or "" for job in jobs for step in job.steps))
        ordered = sorted(figures.values(), key=lambda each: steps.index(each.step))
        self._grouped = [each for each in ordered if each.sample.group]
        main = [each for each in ordered if not each.sample.group]
        self._varying = [each for each in main if len(each.values) > 1]
        done = [at for at, job in enumerate(jobs) if all(each.done for each in job.results)]
        # Where the arms differ in some figures, those in which all agree need no column.
        self._same = [
            each
            for each in main
            if self._varying and len(each.values) == 1 and done and all(each.arms[at] for at in done)
        ]
        columns = [each.column() for each in main if each not in self._same]
        columns += (GridColumn(label, cells, step, True) for (step, label), cells in answers.items())
        self._columns = sorted(columns, key=lambda column: steps.index(column.step))

    def _key_columns(self) -> list[GridColumn]:
        return [GridColumn(name, cells) for name, cells in self._keys.items()]

    def _note(self) -> str:
        same = "; ".join(each.sample.text + f" (step {each.step})" * bool(each.step) for each in self._same)
        return same and f"The same in every finished arm: {same}."

    def _failures(self) -> _Messages:
        return _by_message(
            (at, step.name or "", result.cause)
            for at, job in enumerate(self._jobs)
            for step, result in job.outcomes()
            if result.error and result.state != "skipped"
        )

    def text(self, width: int) -> str:
        """Lay out the table for a terminal. Nothing in it is cut: figures that do not fit go in a second one."""
        keys = self._key_columns()
        blocks = [[*keys, GridColumn("status", self._states)]]
        for column in self._columns:
            if len(blocks[-1]) > len(keys) and _width([*blocks[-1], column]) > width:
                blocks.append(list(keys))
            blocks[-1].append(column)
        folders = GridColumn("out", [path_of(job.steps[-1]) for job in self._jobs])
        if any(folders.cells) and _width([*blocks[-1], folders]) <= width:
            blocks[-1].append(folders)
        lines = [
            f"{count_of(len(self._jobs), 'arm')}: {counted(self._states)}",
            "\n\n".join(map(_printed, blocks)),
        ]
        if len(self._jobs) > _PRINTED_ARMS:
            lines.append(f"  and {len(self._jobs) - _PRINTED_ARMS:,} more")
        lines += filter(None, [self._note()])
        for (step, cause), arms in itertools.islice(
            (failures := self._failures()).items(), _PRINTED_FAILURES
        ):
            name = printable(f"{step} {self._jobs[arms[0]].label}".strip())
            name += f" and {len(arms) - 1:,} more" * (len(arms) > 1)
            lines.append(f"[{name}] {cut(printable(cause), max(width - len(name) - 3, 40))}")
        if len(failures) > _PRINTED_FAILURES:
            lines.append(f"and {len(failures) - _PRINTED_FAILURES:,} more failures")
        return "\n".join(lines)

    def report(self, title: str, seconds: float) -> Report:
        jobs, keys = self._jobs, self._key_columns()
        status = [GridColumn("status", self._states)] * any(r.failed for job in jobs for r in job.results)
        warnings = ((at, step, text) for at, job in enumerate(jobs) for step, _, text in warnings_of(job))
        paths = [{step.name or "out": path_of(step) for step in job.steps} for job in jobs]
        names = dict.fromkeys(name for own in paths for name in own if own[name])
        folders = [GridColumn(name, [own.get(name, _ABSENT) for own in paths]) for name in names]
        has_one_flow = jobs[0].is_pipeline and all([*own] == [*paths[0]] for own in paths)
        sections: list[ReportSection] = [
            ChartGrid("Comparison", [*keys, *status, *self._columns], self._note()),
            *self._listed("Failures", "error", self._failures()),
            *self._charts(),
            *self._side_by_side(),
            *([flow_of(jobs)] if has_one_flow else []),
            *self._listed("Warnings", "warning", _by_message(warnings)),
            *([ChartGrid("Folders", [*keys, *folders])] if folders else []),
        ]
        return Report(title, {"arms": counted(self._states), "time": show_seconds(seconds)}, sections, [])

    def _listed(self, title: str, kind: str, messages: _Messages) -> list[ChartGrid]:
        """Give each message a row, with the swept values of the arms that have it."""
        columns = []
        for name, cells in self._keys.items():
            found = (dict.fromkeys(cells[at] for at in arms) for arms in messages.values())
            count = len(set(cells))
            columns.append(GridColumn(name, ["all" if len(each) == count else some(each) for each in found]))
        columns.append(GridColumn("arms", [f"{len(arms):,}" for arms in messages.values()], is_number=True))
        columns += (
            GridColumn(name, cells)
            for name, *cells in zip(("step", kind), *messages, strict=True)
            if any(cells)
        )
        return [ChartGrid(title, columns)] if messages else []

    def _charts(self) -> list[ReportSection]:
        """Plot the figures against each key that takes numbers. Without such a key, each arm gets a bar."""
        shapes: dict[tuple[str | None, ...], _Figure] = {}
        for figure in self._varying:  # a count and its share would give one chart twice
            largest = max(map(abs, figure.values))
            shapes.setdefault(tuple(each and f"{each.value / largest:.9g}" for each in figure.arms), figure)
        figures = list(shapes.values())[:_PLOTTED_FIGURES]
        numeric = [
            key for key, cells in self._keys.items() if sum(_number(v) is not None for v in set(cells)) > 1
        ]
        if numeric and figures:
            return [self._curves(key, figures) for key in numeric[:_PLOTTED_KEYS]]
        return [self._bars(figure) for figure in figures]

    def _bars(self, figure: _Figure) -> Bars:
        arms = [(row, each) for row, each in zip(self._rows(), figure.arms, strict=True) if each]
        labels, values = [" · ".join(row.values()) for row, _ in arms], [each.value for _, each in arms]
        unit = figure.sample.unit
        if unit == "bytes":
            power = min(int(math.log10(max(1, *values))) // 3, 4)
            values, unit = [each / 1000**power for each in values], f"{' kMGT'[power].strip()}B"
        values = [100 * each for each in values] if unit == "%" else values
        return Bars(figure.title, labels, values, " · ".join(self._keys), unit)

    def _rows(self) -> list[dict[str, str]]:
        return [dict(zip(self._keys, row, strict=True)) for row in zip(*self._keys.values(), strict=True)]

    def _curves(self, key: str, figures: Sequence[_Figure]) -> Curves:
        """Join the arms that differ only in `key`. Colours tell the values of a second key, and dashes of a third."""
        numbers = {value: _number(value) for value in self._keys[key]}
        values = dict(sorted(numbers.items(), key=lambda pair: (pair[1] is None, pair[1])))
        others = {name: list(dict.fromkeys(cells)) for name, cells in self._keys.items() if name != key}
        by_count = sorted(others, key=lambda name: -len(others[name]))
        coloured = next((name for name in by_count if len(others[name]) <= COLOURS), "")
        dashed = next((name for name in by_count if name != coloured and len(others[name]) <= DASHES), "")
        colours, dashes = others.get(coloured, []), others.get(dashed, [])
        rows, order, plots = self._rows(), {value: at for at, value in enumerate(values)}, []
        for figure in figures:
            lines = defaultdict[tuple[int, int, tuple[str, ...]], list[tuple[str, float, str]]](list)
            for row, job, each in zip(rows, self._jobs, figure.arms, strict=True):
                if each:
                    colour = colours.index(row[coloured]) if colours else 0
                    dash = dashes.index(row[dashed]) if dashes else 0
                    point = row[key], each.value, f"{job.label}: {each.shown}"
                    lines[colour, dash, tuple(row[name] for name in others)].append(point)
            curves = [Curve(sorted(own, key=lambda p: order[p[0]]), *line[:2]) for line, own in lines.items()]
            plots.append((figure.title, figure.sample.unit, curves))
        rest = some(name for name in others if name not in (coloured, dashed))
        note = rest and f"Each value of {rest} has a line of its own. Point at a dot to see its arm."
        legend = {coloured: colours} if colours else {}, {dashed: dashes} if dashes else {}
        return Curves(f"Against {key}", key, values, plots, *legend, note)

    def _side_by_side(self) -> Iterator[ChartGrid]:
        """Draw each group of figures, such as the removals by filter, as bars on one scale."""
        groups = defaultdict[tuple[str, str], list[_Figure]](list)
        for each in self._grouped:
            if each.values != {0}:
                groups[each.step, each.sample.group].append(each)
        for (step, group), figures in groups.items():
            largest, columns = max(abs(value) for each in figures for value in each.values), []
            for figure in figures:
                bars = [abs(each.value) / largest if each else 0 for each in figure.arms]
                columns.append(GridColumn(figure.sample.name, figure.column().cells, bars=bars))
            title = figures[0].sample._replace(name=group).heading
            yield ChartGrid(f"{step}: {title}".removeprefix(": "), [*self._key_columns(), *columns])


def _by_message(found: Iterable[tuple[int, str, str]]) -> _Messages:
    messages: _Messages = {}
    for at, step, text in dict.fromkeys(found):
        messages.setdefault((step, text), []).append(at)
    return messages


def _number(value: str) -> float | None:
    for parse in parse_count, float, parse_size:
        with contextlib.suppress(SettingsError, ValueError):
            return number if math.isfinite(number := parse(value)) else None
    return None


def _trimmed(values: list[str]) -> list[str]:
    """Leave out the folders with which all of a key's values begin, if they are long."""
    paths = [value.split("/") for value in values]
    shared = sum(
        1 for _ in itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    )
    shared = min(shared, *(len(list(filter(None, path))) - 1 for path in paths))
    is_long = shared > 0 and max(map(len, values)) > _LONG_VALUE and not values[0].startswith("[")
    return ["/".join(["…", *path[shared:]]) for path in paths] if is_long else values


def _heading_lines(column: GridColumn) -> list[str]:
    """Break a heading that is wider than its cells, at its last space or dot."""
    heading = printable(column.heading)
    at = max(heading.rfind(" "), heading.rfind(".")) + 1
    first, last = heading[:at].rstrip(), heading[at:]
    return [first, last] if len(heading) > max(map(len, column.cells)) else ["", heading]


def _column_width(column: GridColumn) -> int:
    return max(
        map(len, [column.step, *_heading_lines(column), *map(printable, column.cells[:_PRINTED_ARMS])])
    )


def _width(columns: Sequence[GridColumn]) -> int:
    return sum(_column_width(column) + 2 for column in columns)


def _printed(columns: Sequence[GridColumn]) -> str:
    texts = []
    for step, own in itertools.groupby(columns, lambda column: column.step):
        rows = []
        for column in own:
            pad, width = str.rjust if column.is_number else str.ljust, _column_width(column)
            cells = [*_heading_lines(column), *map(printable, column.cells[:_PRINTED_ARMS])]
            rows.append([pad(cell, width) for cell in cells])
        lines = ["  ".join(row) for row in zip(*rows, strict=True)]
        texts.append([f"{step} ".ljust(len(lines[0]), "-" if step else " ")[: len(lines[0])], *lines])
    return "\n".join(filter(None, (f"  {'  '.join(row)}".rstrip() for row in zip(*texts, strict=True))))
