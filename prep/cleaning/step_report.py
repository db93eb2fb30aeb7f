"""What the summary and the report say of languages, redaction and annotations, from the job's tally."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prep.cleaning.languages import OTHER_NAME, UNSPACED_NAME
from prep.core.sections import Bars, Figures, Section, Table
from prep.core.untrusted import printable

RULES_BY_LANGUAGE, REDACTED = "rules by language", "redacted text"
"""The titles of Steps' counts. With their spaces, they are no annotation's name."""
_BARS, _LISTED = 30, 6


def bin_width(level: int) -> float:
    """Return one of … 0.1, 0.5, 1, 5, 10 …, each of which divides the next. Level 0 is 1."""
    return float(f"{5 if level % 2 else 1}e{level // 2}")


def tally_figures(tally: Mapping[str, Any], has_model: bool) -> Figures:
    found = {}
    rules = Counter[str](tally.get(RULES_BY_LANGUAGE, {}).get("counts"))
    other, unspaced = rules.pop(OTHER_NAME, 0), rules.pop(UNSPACED_NAME, 0)
    if rules.keys() - {"en"}:
        found["by language"] = f"the filters applied each language's published values: {_listed(rules)}"
    if other:
        advice = (
            "No values are published for their languages"
            if has_model
            else "language=all applies each one's own"
        )
        found["not English"] = (
            f"{other:,} skipped the rules on stop words, word length and alphabetic words. {advice}"
        )
    if unspaced:
        found["no spaces"] = (
            f"{unspaced:,} in a script without spaces skipped the rules on words and sentences"
        )
    if REDACTED in tally:
        found["redacted"] = _listed(Counter(tally[REDACTED]["counts"])) or "nothing"
    for name, column in _annotations(tally):
        if "counts" in column:
            found[printable(f"column {name}")] = _listed(Counter(column["counts"]))
    return found


def tally_sections(tally: Mapping[str, Any]) -> Iterator[Section]:
    note = "Of the documents that reached this step, also those that were removed later."
    for name, column in _annotations(tally):
        if "counts" in column:
            if top := dict(Counter(column["counts"]).most_common(_BARS)):
                yield Bars(name, list(top), list(top.values()), y_label="documents", note=note)
            continue
        width, bins = bin_width(column["level"]), {index: rest for index, *rest in column["bins"]}
        starts = {index: f"{index * width:.10g}" for index in range(min(bins), max(bins) + 1)}
        counts = [bins[index][0] if index in bins else 0 for index in starts]
        yield Bars(name, list(starts.values()), counts, f"{name}, in steps of {width:g}", "documents", note)
        rows = [[starts[index], *rest] for index, rest in bins.items()]
        yield Table(f"Examples of {name}", ["from", "documents", name, "text"], rows, "One for each bar.")


def _annotations(tally: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, each) for name, each in tally.items() if name not in (RULES_BY_LANGUAGE, REDACTED)]


def _listed(counts: Counter[str]) -> str:
    shown = [f"{count:,} {printable(label)}" for label, count in counts.most_common(_LISTED) if count]
    return ", ".join(shown + ["…"] * (len(counts) > _LISTED))
