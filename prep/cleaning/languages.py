"""Says which values the built-in filters apply to text in each language, and which rules they skip for it.

A document's language is a number: one of the first three here, or a row of `languages.csv` that has values.
"""

import csv
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from prep.core.arrays import Array

ENGLISH, OTHER, UNSPACED = range(3)
"""`OTHER` is unknown or has no published values. `UNSPACED` is written without spaces between words."""
OTHER_NAME, UNSPACED_NAME = "other", "without spaces"
WORD_RULES = (
    *("gopher_quality.min_mean_word_length", "gopher_quality.max_mean_word_length"),
    *(
        "gopher_quality.min_alphabetic_words",
        "gopher_quality.min_stop_words",
        "refinedweb.min_alphabetic_words",
    ),
)
"""Their defaults describe English."""
SPACE_RULES = (
    *("gopher_quality.max_hashes_per_word", "gopher_quality.max_ellipses_per_word"),
    *(f"gopher_repetition.max_top_{size}gram" for size in (2, 3, 4)),
    *("fineweb.min_punctuated_lines", "fineweb.max_short_lines", "fineweb.max_newlines_per_word"),
    "c4.min_sentences",
)
"""These too mean nothing where neither words nor sentences can be told by spaces."""


@dataclass(frozen=True)
class Language:
    code: str
    label: str = ""
    """As GlotLID names it, with its script."""
    limits: Mapping[str, float] = field(default_factory=dict)
    stop_words: Sequence[str] = ()


@functools.cache
def _table() -> list[Language]:
    lines = Path(__file__).with_suffix(".csv").read_text("utf-8").splitlines()
    rows = csv.DictReader((line for line in lines if not line.startswith("#")), restval="")
    return [
        Language(
            row["code"],
            row["label"],
            {rule: float(value) for rule, value in row.items() if "." in rule and value},
            row["stop_words"].split(),
        )
        for row in rows
    ]


@functools.cache
def languages() -> list[Language]:
    english = Language("en", stop_words=("the", "be", "to", "of", "and", "that", "have", "with"))
    return [
        english,
        Language(OTHER_NAME),
        Language(UNSPACED_NAME),
        *(each for each in _table() if each.limits),
    ]


def code_of(label: str) -> str:
    """Return the two-letter code of a label such as `deu_Latn`. Any other label is its own."""
    return next((each.code for each in _table() if each.label == label), label)


def is_named(label: str, wanted: str) -> bool:
    """Tell whether a model's label is the language that a user named as `de`, `deu` or `deu_Latn`."""
    return wanted in (label, label.partition("_")[0], code_of(label)) or code_of(wanted) == label


def language_of(label: str) -> int:
    """Return the language for a model's label. A code that is written in two scripts does not tell the values."""
    if code_of(label) == "en":
        return ENGLISH
    found = [number for number, each in enumerate(languages()) if label in (each.code, each.label)]
    return found[0] if len(found) == 1 else OTHER


def limits_by_language(rule: str, limit: float, is_default: bool) -> Array:
    """Return a rule's limit for each language, with NaN where it is skipped. One that the user set holds for all."""
    limits = np.array([each.limits.get(rule, limit) if is_default else limit for each in languages()], float)
    if rule in WORD_RULES and (is_default or rule.endswith("stop_words")):
        limits[OTHER] = math.nan
    if rule in WORD_RULES + SPACE_RULES:
        limits[UNSPACED] = math.nan
    return limits
