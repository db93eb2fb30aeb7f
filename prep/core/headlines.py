"""Headline figures: the few numbers by which two runs of a task are compared."""

from collections.abc import Iterable
from typing import NamedTuple

from prep.core.quantities import show_size

_IN_VALUE = ("", "bytes", "%")


class Headline(NamedTuple):
    name: str
    """A count is named after what it counts, as in `train tokens`, and needs no unit."""
    value: float
    unit: str = ""
    """`bytes` are shown as a size, and `%` takes a share between 0 and 1. Any other is shown as it is."""
    group: str = ""
    """Figures of a group, such as the documents `removed` by each filter, are drawn side by side."""

    @property
    def shown(self) -> str:
        """The value, with its unit only if that is a size or a percentage."""
        if self.unit == "bytes":
            return show_size(self.value)
        if self.unit == "%":
            return f"{self.value:.1%}" if self.value >= 0.1 or not self.value else f"{100 * self.value:#.3g}%"
        is_whole = isinstance(self.value, int) or abs(self.value) >= 1000
        return f"{round(self.value):,}" if is_whole else f"{self.value:#.4g}"

    @property
    def heading(self) -> str:
        """The name, with the unit that `shown` leaves out."""
        return self.name if self.unit in _IN_VALUE else f"{self.name} ({self.unit})"

    @property
    def text(self) -> str:
        return f"{self.name} {self.shown}" + f" {self.unit}" * (self.unit not in _IN_VALUE)


def as_metrics(headlines: Iterable[Headline], step: str | None = None) -> dict[str, float]:
    """Name each figure as MLflow shows it: `clean.kept_text_bytes`, or `clean.removed.c4`."""
    metrics = {}
    for each in headlines:
        unit = "" if each.group else each.unit.replace("%", "share")
        name = ".".join(filter(None, [step, each.group, f"{each.name} {unit}".strip()]))
        metrics[name.replace(" ", "_")] = each.value
    return metrics
