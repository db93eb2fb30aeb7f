"""Puts the rows of `dedup_against` before a job's own: from an output's index, or by a scan like the job's.

Outside the search for duplicates, the job's own rows count from 0, and these have the negative numbers before them.
"""

import collections
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from prep.cleaning.annotation.models import LANGUAGE
from prep.cleaning.chats import has_rows, holds_chats
from prep.cleaning.earlier import EDITING_FILTERS, EarlierCorpus
from prep.cleaning.output_index import indexed_parts, read_sources
from prep.cleaning.scan import ScannedPart, ScannedParts, scan_map, scanned_parts
from prep.cleaning.screen import Screen
from prep.cleaning.writing import SourceSurvey, take_survey
from prep.core.errors import SettingsError
from prep.core.untrusted import printable
from prep.engine.parts import PartWriter
from prep.engine.sorted_parts import Phases, run_units
from prep.engine.stage import Stage
from prep.text.corpus import Corpus


@dataclass(frozen=True)
class SeenCorpus:
    earlier: EarlierCorpus
    screen: Screen
    parts: Sequence[ScannedPart] = ()

    @functools.cached_property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def stats(self) -> dict[str, Any]:
        """Describe it for the manifest. `index` is the version of the output whose index was used."""
        index = self.earlier.inputs[0].version if self.earlier.index else None
        bad = sum((part.entry.info or {}).get("bad", 0) for part in self.parts)
        return {"name": self.earlier.name, "rows": self.rows, "bad": bad, "index": index}


def seen_corpus(earlier: EarlierCorpus, screen: Screen) -> SeenCorpus:
    """Prepare to read a corpus. It gets the edits that it lacks, since duplicates are judged on the edited text."""
    options, files = earlier.dataset.options(), earlier.source.files
    own, chats = screen.corpus, holds_chats(files, options)
    # A corpus without rows fits either.
    if chats != own.options.chats and (
        has_rows(own.files, own.options) if chats else has_rows(files, options)
    ):
        kinds = ("chats", "plain text") if chats else ("plain text", "chats")
        raise SettingsError(
            f"dedup_against: {printable(earlier.name)} holds {kinds[0]} and the dataset holds {kinds[1]}, "
            "so no row could be a duplicate. Leave it out, or name its column, as in '{path: PATH, column: NAME}'."
        )
    options, reasons = replace(options, chats=chats, all_columns=not earlier.index), set(earlier.lacks)
    if reasons.intersection(EDITING_FILTERS):  # what they edit depends on the language
        reasons |= {LANGUAGE, "rules"}
    steps = [step for step in screen.steps if step.reason in reasons and not chats]
    return SeenCorpus(earlier, replace(screen, corpus=Corpus(files, options), steps=steps, index=None))


def find_seen(stage: Stage, corpora: Sequence[SeenCorpus], skip_bad: bool) -> Phases[list[SeenCorpus]]:
    """Give each corpus its parts. Those that have an index come first."""
    found = list[SeenCorpus]()
    if indexed := [each for each in corpora if each.earlier.index]:
        method = indexed[0].screen.method
        assert method
        listed = indexed_parts(
            stage, [(each.earlier, each.screen.corpus.options) for each in indexed], method
        )
        found += [replace(each, parts=parts) for each, parts in zip(indexed, listed, strict=True)]
    for number, each in enumerate(corpora[len(indexed) :]):
        units, prefix = each.screen.corpus.units, f"seen-{number}"
        yield scan_map(stage, each.screen, units, skip_bad, prefix)
        found.append(replace(each, parts=scanned_parts(stage, prefix)))
    return found


def with_seen(seen: Sequence[SeenCorpus], own: ScannedParts) -> ScannedParts:
    """Number the parts and the rows through all corpora."""
    return ScannedParts(own.stage, itertools.chain(*(each.parts for each in seen), own)) if seen else own


def check_seen(stage: Stage, seen: Sequence[SeenCorpus]) -> Phases[None]:
    """Check the scanned texts that were compared. Those of the job's own rows are checked as they are written."""

    def check(name: str, part: ScannedPart) -> None:
        collections.deque(part.passed_rows(), 0)
        PartWriter(stage, name).close()

    scanned = [part for each in seen if not each.earlier.index for part in each.parts]
    yield from run_units(stage, "checked", scanned, check, "Checking")


def survey_with_seen(
    survey: SourceSurvey, stage: Stage, seen: Sequence[SeenCorpus], skip_bad: bool, warn: bool
) -> SourceSurvey:
    """Add the files of the earlier corpora to a job's survey, so that it can name the place of any row."""
    names, stretches, start = list(survey.names), [], -sum(each.rows for each in seen)
    for each in seen:
        if each.earlier.index:
            own_names, own = read_sources(each.earlier)
        else:
            found = take_survey(ScannedParts(stage, each.parts), each.screen.corpus, skip_bad, warn)
            own_names, own = found.names, found.stretches
        stretches.append(own + np.array([start, len(names), 0]))
        names += [f"{printable(each.earlier.name)}: {name}" for name in own_names]
        start += each.rows
    return replace(survey, names=names, stretches=np.concatenate([*stretches, survey.stretches]))
