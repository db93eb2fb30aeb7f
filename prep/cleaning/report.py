"""The summary, the warnings and the report of a cleaned corpus."""

from collections.abc import Iterator, Mapping
from typing import Any

from prep.cleaning.filters import FILTERS
from prep.cleaning.step_report import tally_figures, tally_sections
from prep.core.headlines import Headline
from prep.core.quantities import count_of, show_size
from prep.core.sections import Bars, Cell, Figures, Section, Table
from prep.core.untrusted import printable, some
from prep.engine.manifest import Manifest
from prep.text.report import bad_rows, source_figures, source_warnings

_UNMEASURED = ("where", "bad_row")
"""The readers drop the text of these rows."""


def by_reason(stats: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """Return the documents and the bytes that each step removed, in the order of the steps."""
    totals: dict[str, tuple[int, int]] = {}
    for each in stats["funnel"]:
        documents, size = totals.get(each["reason"], (0, 0))
        totals[each["reason"]] = documents + each["documents"], size + each["bytes"]
    return totals


def amount(reason: str, documents: int, share: float, size: int) -> str:
    """Describe the rows that a step removed, or those that are kept."""
    return f"{count_of(documents, 'document')} ({share:.1%})" + f", {show_size(size)}" * (
        reason not in _UNMEASURED
    )


def figures(manifest: Manifest) -> Figures:
    stats = manifest.stats
    read = stats["rows"]["read"]
    found = {"read": f"{count_of(read, 'document')}, {show_size(stats['source_text_bytes'])} of text"}
    for reason, (documents, size) in by_reason(stats).items():
        found[printable(reason)] = f"removed {amount(reason, documents, documents / max(1, read), size)}"
    if edited := stats["edited_bytes"]:
        change = "took {} out of" if edited > 0 else "added {} to"
        found["edits"] = f"{change.format(show_size(abs(edited)))} the kept documents"
    found["kept"] = amount("kept", stats["documents"], stats["documents"] / max(1, read), stats["text_bytes"])
    found |= tally_figures(stats.get("tally", {}), bool(manifest.settings.get("language")))
    if names := stats.get("columns_unredacted"):
        found["not redacted"] = f"the column{'s' * (len(names) > 1)} {some(names, 20)}"
    for name, own in stats.get("sources", {}).items():
        kept = amount("kept", own["documents"], own["documents"] / max(1, own["read"]), own["text_bytes"])
        repeats = [
            f"; {count:,} repeat {other}"
            for other, count in own["repeats"].items()
            if count and other != name
        ]
        found[f"source {name}"] = f"kept {kept}{''.join(repeats)}"
    for each in stats.get("dedup_against", ()):
        how = "from its index" if each["index"] else "read in full"
        skipped = f", {count_of(each['bad'], 'bad row')} skipped" * bool(each["bad"])
        found[f"seen in {printable(each['name'])}"] = f"{count_of(each['rows'], 'document')}, {how}{skipped}"
    for each in stats.get("benchmarks", ()):
        found[f"benchmark {printable(each['name'])}"] = (
            f"{each['found']:,} of {each['items']:,} items found ({each['found'] / each['items']:.1%}), "
            f"{each['too_short']:,} too short to check; read from {some(each['columns'])}"
        )
    if bands := (duplicates := stats.get("duplicates", {})).get("bands"):
        found["MinHash"] = f"{bands} bands of {duplicates['hashes_per_band']} hashes"
    return found | source_figures(stats)


def headlines(manifest: Manifest) -> Iterator[Headline]:
    stats = manifest.stats
    yield Headline("kept documents", stats["documents"])
    yield Headline("kept", stats["documents"] / max(1, stats["rows"]["read"]), "%")
    yield Headline("kept text", stats["text_bytes"], "bytes")
    for reason, (documents, _) in by_reason(stats).items():
        yield Headline(reason, documents, "documents", "removed")


def warnings(manifest: Manifest) -> Iterator[str]:
    yield from source_warnings(manifest)
    stats, filters = manifest.stats, manifest.settings["filters"]
    left = read = stats["rows"]["read"]
    for reason, (documents, _) in by_reason(stats).items():
        if reason in filters and 2 * documents > left:
            advice = " Its rules were made for web pages." * (reason in FILTERS)
            yield (
                f"{printable(reason)} removed most of its input: {documents:,} of {left:,} documents.{advice} "
                "See the examples in the report."
            )
        left -= documents
    foreign = sum(each["documents"] for each in stats["funnel"] if each["rule"] == "min_stop_words")
    if 100 * foreign > read and not manifest.settings.get("language"):
        yield (
            f"{foreign:,} of {read:,} documents were removed for lack of English stop words. "
            "If they are in another language, set language=all or gopher_quality.min_stop_words=off."
        )
    if not stats["documents"]:
        yield "No document was kept."
    if names := stats["columns_as_json"]:
        yield f"The values of these columns share no type, and were written as text: {some(names)}."
    if names := stats.get("columns_renamed"):
        yield f"Columns that repeat the name of another were numbered: {some(names)}."


def sections(manifest: Manifest) -> list[Section]:
    stats = manifest.stats
    steps = by_reason(stats)
    left = [stats["rows"]["read"]]
    for documents, _ in steps.values():
        left.append(left[-1] - documents)
    found: list[Section] = [
        Bars("Documents left after each step", ["source", *steps], left, y_label="documents"),
        Table(
            "Funnel", ["reason", "rule", "documents", "text", "documents left", "text left"], _funnel(stats)
        ),
    ]
    examples = [
        [each["reason"], each["rule"] or "", example["place"], example["text"]]
        for each in stats["funnel"]
        for example in each["examples"]
        if "item" not in example
    ]
    matches = [
        [e["place"], e["text"], e["item"]] for f in stats["funnel"] for e in f["examples"] if "item" in e
    ]
    duplicates = stats.get("duplicates", {})
    pairs = [
        [
            each["similarity"],
            *(f"[{each[side]['place']}] {each[side]['text']}" for side in ("kept", "removed")),
        ]
        for each in duplicates.get("pairs", ())
    ]
    clusters = [[each["documents"], each["place"], each["text"]] for each in duplicates.get("largest", ())]
    benchmarks = [
        [
            each["name"],
            each["items"],
            each["too_short"],
            each["found"],
            f"{each['found'] / each['items']:.1%}",
        ]
        for each in stats.get("benchmarks", ())
    ]
    tables = [
        *_by_source(stats),
        Table(
            "Removed by filters",
            ["reason", "rule", "source", "text"],
            examples,
            "The first few of each rule.",
        ),
        Table("Benchmarks", ["benchmark", "items", "too short", "found", "share"], benchmarks),
        Table("Contaminated documents", ["source", "text", "benchmark item"], matches),
        Table(
            "Duplicates",
            ["similarity", "kept", "removed"],
            pairs,
            "The least similar pairs, where they begin to differ.",
        ),
        Table(
            "Largest clusters",
            ["documents", "kept", "text"],
            clusters,
            f"Of {duplicates.get('clusters', 0):,}. A cluster is a kept document with its duplicates.",
        ),
    ]
    return [
        *found,
        *tally_sections(stats.get("tally", {})),
        *(table for table in tables if table.rows),
        *bad_rows(stats),
    ]


def _by_source(stats: Mapping[str, Any]) -> Iterator[Table]:
    def cell(documents: int, size: int) -> str:
        return f"{documents:,}" + f" ({show_size(size)})" * bool(size)

    if not (sources := stats.get("sources")):
        return
    rows = [["read", "", *(cell(own["read"], own["source_text_bytes"]) for own in sources.values())]]
    for each, *own in zip(stats["funnel"], *(own["funnel"] for own in sources.values()), strict=True):
        if each["documents"]:
            rows.append(
                [each["reason"], each["rule"] or "", *(cell(c["documents"], c["bytes"]) for c in own)]
            )
    rows.append(["kept", "", *(cell(own["documents"], own["text_bytes"]) for own in sources.values())])
    yield Table("Documents by source", ["reason", "rule", *sources], rows)
    if "duplicates" in stats:
        repeats = [[name, *(own["repeats"][other] for other in sources)] for name, own in sources.items()]
        note = "A row's source lost so many documents as duplicates of those kept in a column's source."
        yield Table("Which source repeats which", ["", *sources], repeats, note)


def _funnel(stats: Mapping[str, Any]) -> list[list[Cell]]:
    documents, size = stats["rows"]["read"], stats["source_text_bytes"]
    rows: list[list[Cell]] = [["source", "", "", "", documents, show_size(size)]]
    edits = {
        "reason": "edits to kept documents",
        "rule": None,
        "documents": 0,
        "bytes": stats["edited_bytes"],
    }
    for each in (each for each in [*stats["funnel"], edits] if each["documents"] or each["bytes"]):
        documents, size = documents - each["documents"], size - each["bytes"]
        shown = "-" * (each["bytes"] < 0) + show_size(abs(each["bytes"]))  # edits may add text
        removed = each["documents"], "" if each["reason"] in _UNMEASURED else shown
        rows.append([each["reason"], each["rule"] or "", *removed, documents, show_size(size)])
    return rows
