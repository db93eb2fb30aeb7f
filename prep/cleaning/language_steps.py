"""The Steps that keep the wanted languages, and that tell the built-in filters each document's language."""

import functools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from prep.cleaning.annotation.annotate import label_columns, lazily
from prep.cleaning.annotation.models import LANGUAGE, ScoringModel
from prep.cleaning.counting.stop_words import english_or_other, is_unspaced
from prep.cleaning.languages import ENGLISH, UNSPACED, code_of, is_named, language_of, languages
from prep.cleaning.step_report import RULES_BY_LANGUAGE
from prep.cleaning.steps import DocumentBatch, Step, Verdict
from prep.core.arrays import Array
from prep.core.errors import SettingsError, nearest
from prep.core.untrusted import printable, some


def language_step(model: ScoringModel, wanted: Sequence[str], threshold: float) -> Step:
    """Make the Step that stores each document's language, and removes those that are not `wanted` or not certain."""
    load = lazily(model)

    @functools.cache
    def is_wanted() -> Array:
        labels = load().labels
        named = np.array([[name == "all" or is_named(label, name) for label in labels] for name in wanted])
        for name in (name for name, row in zip(wanted, named, strict=True) if not row.any()):
            hint = nearest(name, [*labels, *map(code_of, labels)])
            raise SettingsError(
                printable(f"language={name}: the model has only the labels {some(labels, 8)}.{hint}")
            )
        return np.asarray(named.any(axis=0))

    def judge(documents: DocumentBatch) -> Verdict:
        labels, scores = load().predict(documents.texts, None)
        rules = np.where(is_wanted()[labels], 2 * (scores < threshold), 1)
        return Verdict(rules, annotations=label_columns(LANGUAGE, load().labels, labels, scores))

    return Step(LANGUAGE, ["language", "language_threshold"][: 1 + (threshold > 0)], judge)


def rules_step(has_labels: bool) -> Step:
    """Make the Step that decides, by the language Step's labels or else by a look at the text, which rules apply."""
    number_of = functools.cache(language_of)

    def judge(documents: DocumentBatch) -> Verdict:
        unspaced = is_unspaced(documents.texts)
        if has_labels:
            found = np.array(list(map(number_of, documents.annotation(LANGUAGE).to_pylist())), np.int16)
            unspaced &= found != ENGLISH
        else:
            found = english_or_other(documents.tagged)
        found[unspaced] = UNSPACED
        counts = Counter[str]()
        for number, count in zip(*np.unique(found, return_counts=True), strict=True):
            counts[languages()[number].code] += int(count)
        return Verdict(np.zeros(len(found), bool), languages=found, counts={RULES_BY_LANGUAGE: counts})

    return Step("rules", [], judge)
