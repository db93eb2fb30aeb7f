"""`task=stats`: counts a corpus's documents, bytes and tokens by the values of a column."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prep.core.headlines import Headline
from prep.core.memory import loading
from prep.core.quantities import show_size
from prep.core.sections import Bars, Cell, Figures, Section, Table, doubling_bars
from prep.core.settings import group, key, text
from prep.core.untrusted import printable
from prep.engine.claim import pinned_commits
from prep.engine.job import Job, Target
from prep.engine.manifest import Manifest
from prep.engine.phases import Outcome, Phase, Plan
from prep.engine.stage import Stage
from prep.inspection.format import Format, FoundFile, Inspection, reading_manifest
from prep.tasks.task import Task
from prep.text.batch import SOURCE_NAME
from prep.text.dataset import on_error_key
from prep.text.named_sources import DatasetOrSources
from prep.text.report import bad_rows, refuse_skipped_rows, rows_figure, source_figures, source_warnings
from prep.tokenizers.lookup import TokenizerSettings

FILE = "stats.json"
_COUNTS = "documents", "bytes", "tokens"
_PRINTED_GROUPS = 20


@dataclass(frozen=True)
class StatsSettings(DatasetOrSources):
    tokenizer: TokenizerSettings = group(TokenizerSettings)
    by: str | None = key(
        None,
        text,
        "The column whose values are the groups, as in `meta.lang`. By default each source is one.",
    )
    on_error: str = on_error_key()


def plan(settings: StatsSettings, job: Job) -> Plan:
    source = settings.find_files(job, pinned_commits(job.out))
    tokenizer = settings.tokenizer.find_without_delimiters()
    by = None if settings.sources and settings.by == SOURCE_NAME else settings.by

    def count(stages: Sequence[Stage]) -> Phase:
        with loading():
            from prep.text.corpus import Corpus
            from prep.text.scanning import ScanCounts, scan
            from prep.tokens import counting

        options = replace(settings.read_options(), all_columns=bool(by), only_column=by)
        corpus, counts = Corpus(source.files, options), counting.GroupCounts(by)
        if by:
            counting.require_column(Corpus(source.files, replace(options, only_column=None)), by)
        with loading():
            encoder = counting.counter_for(tokenizer, job.workers, corpus.size)

        def finish(reading: ScanCounts, _: object) -> Outcome:
            outcome = counts.write(stages[0], FILE, reading)
            return replace(
                outcome, stats=outcome.stats | source.stats(corpus.choice_through(len(source.files)))
            )

        run = functools.partial(counting.count_rows, encoder, corpus, by)
        return scan(stages[0], corpus, settings.on_error == "skip", run, counts.add, finish)

    target = Target("stats", settings, [*source.inputs, tokenizer.input], [FILE])
    return Plan([target], phases=[count], libraries=("tiktoken", "tokenizers", *source.libraries))


def _figures(manifest: Manifest) -> Figures:
    stats = manifest.stats
    found = {"documents": f"{stats['documents']:,}", "text": show_size(stats["bytes"])}
    found["tokens"] = f"{stats['tokens']:,} of {manifest.settings['tokenizer']['name']}, without delimiters"
    return found | {"rows": rows_figure(stats)} | source_figures(stats)


def _shown(group: Any) -> str:
    return printable(group if isinstance(group, str) else json.dumps(group))[:200]


def _counts(own: dict[str, Any], stats: dict[str, Any]) -> list[Cell]:
    share, ratio = own["tokens"] / max(1, stats["tokens"]), own["bytes"] / max(1, own["tokens"])
    return [own["documents"], show_size(own["bytes"]), own["tokens"], f"{share:.1%}", f"{ratio:.2f}"]


_HEADINGS = "documents", "text", "tokens", "share", "bytes per token"


def _groups(manifest: Manifest, limit: int | None = _PRINTED_GROUPS) -> Table:
    stats = manifest.stats
    rows = [
        [
            _shown(each["group"]),
            *_counts(each, stats),
            round(each["tokens"] / each["documents"]),
            each["longest"],
        ]
        for each in stats["largest"][:limit]
    ]
    note = f"The largest {len(rows):,} of {stats['groups']:,}. {FILE} has all." * (
        len(rows) < stats["groups"]
    )
    return Table(
        "Groups", [manifest.settings["by"] or "source", *_HEADINGS, "mean tokens", "most tokens"], rows, note
    )


def _sections(manifest: Manifest) -> Iterator[Section]:
    stats = manifest.stats
    largest, sources = stats["largest"], stats.get("sources", {})
    yield _groups(manifest, None)
    if len(largest) > 1:
        labels, tokens = [_shown(each["group"]) for each in largest], [each["tokens"] for each in largest]
        yield Bars("Tokens by group", labels, tokens, y_label="tokens")
    if sources:
        rows = [[name, *_counts(own, stats), rows_figure(own)] for name, own in sources.items()]
        yield Table("Sources", ["source", *_HEADINGS, "rows"], rows)
    for title, own in {"": stats, **{f" in {name}": own for name, own in sources.items()}}.items():
        if own["lengths"]:
            yield doubling_bars(f"Document lengths{title}", own["lengths"], "tokens", "documents")
    examples = [[_shown(each["group"]), each["example"]] for each in largest if each["example"]]
    yield Table("Examples", ["group", "text"], examples, "The start of an early document of each group.")
    yield from bad_rows(stats)


def _check(file: FoundFile) -> list[str]:
    """Add up the groups, and compare them with the manifest's totals."""
    assert file.manifest
    try:
        groups = json.loads(file.path.read_bytes())
        totals = {name: sum(each[name] for each in groups) for name in _COUNTS}
    except (ValueError, TypeError, KeyError):
        return ["it is not a JSON list of groups with their counts"]
    with reading_manifest(file.manifest):
        stats = file.manifest.stats
        return [
            f"its groups have {n:,} {name}, not {stats[name]:,}"
            for name, n in totals.items()
            if n != stats[name]
        ]


def _headlines(manifest: Manifest) -> Iterator[Headline]:
    stats = manifest.stats
    yield from (Headline(name, stats[name]) for name in ("documents", "tokens"))
    yield Headline("text", stats["bytes"], "bytes")
    yield Headline("bytes per token", stats["bytes"] / max(1, stats["tokens"]))


TASK = Task(
    name="stats",
    about="Count a corpus's documents, bytes and tokens by any column.",
    example="dataset.path=my/corpus by=language out=data/stats",
    settings=StatsSettings,
    label=lambda settings: settings.source_label(),
    plan=plan,
    figures=_figures,
    headlines=_headlines,
    sections=lambda manifest: list(_sections(manifest)),
    table=_groups,
    accept=refuse_skipped_rows,
    warnings=source_warnings,
    inspection=Inspection(formats=[Format("corpus statistics", lambda file: True, _check)]),
)
