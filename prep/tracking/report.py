"""Renders a job's report as one self-contained HTML page: no scripts, no network requests, all text escaped."""

import functools
import itertools
import math
import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prep.core.quantities import show_size
from prep.core.secrets import redact
from prep.core.sections import Bars, Figures, Section, Table
from prep.core.untrusted import printable
from prep.engine.manifest import Manifest
from prep.tracking import charts, entries
from prep.tracking.charts import ChartGrid, Curves, Flow

if TYPE_CHECKING:
    import jinja2

LIST_LIMIT = 50
"""The most files and inputs shown. The manifest lists them all."""
ROW_LIMIT = 1000
VALUE_LIMIT = 500
_GALLERY = 3
"""This many charts in a row, or more, are drawn small, side by side."""

# Control characters except tab and newline, marks that reorder text, and lone surrogates.
_INVISIBLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]")
_FORMATTED_NUMBER = re.compile(r"-?\d[\d,.]*(e[-+]\d+)?(%| [kMGT]?B)?")


ReportSection = Section | ChartGrid | Curves | Flow


@dataclass(frozen=True)
class Report:
    title: str
    figures: Figures
    sections: Sequence[ReportSection]
    manifests: Sequence[Manifest]


def render(report: Report) -> str:
    manifests = report.manifests
    return _template().render(
        report=report,
        groups=_groups(report.sections),
        artifacts=entries.named(manifests),
        settings=_settings(manifests),
        inputs=entries.inputs_of(manifests),
        versions={name: version for manifest in manifests for name, version in manifest.versions.items()},
    )


def _groups(sections: Sequence[ReportSection]) -> list[tuple[bool, list[ReportSection]]]:
    """Group consecutive sections, and tell for each group whether it is a gallery of small charts."""
    runs = [list(run) for _, run in itertools.groupby(sections, lambda each: isinstance(each, Bars))]
    return [(isinstance(run[0], Bars) and len(run) >= _GALLERY, run) for run in runs]


def _format_time(created: str) -> str:
    try:
        return f"{datetime.fromisoformat(created).astimezone(UTC):%Y-%m-%d %H:%M} UTC"
    except ValueError:
        return created


def _settings(manifests: Sequence[Manifest]) -> dict[str, list[str]]:
    """Map each key to its values. It has several if the artifacts differ."""
    values: dict[str, list[str]] = {}
    for manifest in manifests:
        for key, value in entries.leaves(entries.plain(manifest.settings)):
            text = entries.cut(entries.as_text(value), VALUE_LIMIT)
            if text not in values.setdefault(key, []):
                values[key].append(text)
    return values


def _safe_text(value: Any) -> Any:
    """Redact secrets and escape invisible characters. Jinja applies this to every value that it prints."""
    if not isinstance(value, str) or hasattr(value, "__html__"):
        return value
    return _INVISIBLE.sub(lambda match: printable(match[0]), redact(value).replace("\r\n", "\n"))


def _cell(value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return printable(redact(str(value)))
    number: Any = value
    if isinstance(value, numbers.Integral) or (math.isfinite(number) and 1000 <= abs(number) < 1e15):
        return f"{round(number):,}"
    return f"{number:.4g}"


def _numeric_columns(table: Table) -> set[int]:
    """Return the indexes of the columns that hold only blanks and numbers, formatted or not."""
    cells = [(column, cell) for row in table.rows[:ROW_LIMIT] for column, cell in enumerate(row)]
    filled = [(column, cell) for column, cell in cells if cell not in (None, "", "-")]
    textual = {at for at, cell in filled if isinstance(cell, str) and not _FORMATTED_NUMBER.fullmatch(cell)}
    return {column for column, _ in filled} - textual


@functools.cache
def _template() -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        autoescape=True,
        finalize=_safe_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "cell": _cell,
        "size": show_size,
        "moment": _format_time,
        "numeric_columns": _numeric_columns,
        "as_rows": charts.as_rows,
        "laid_out": charts.laid_out,
        "plotted": charts.plotted,
        "traced": charts.traced,
        "layered": charts.layered,
    }
    environment.globals |= {
        "LIST_LIMIT": LIST_LIMIT,
        "ROW_LIMIT": ROW_LIMIT,
        "WIDE": charts.WIDE,
        "SMALL": charts.SMALL,
        "TALL": charts.TALL,
    }
    return environment.from_string(Path(__file__).with_name("report.html.j2").read_text("utf-8"))
