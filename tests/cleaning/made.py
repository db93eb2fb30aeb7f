"""DocumentBatch for the tests of clean, and their similarity worked out without prep."""

import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prep
from prep.cleaning import scan
from prep.cleaning.filter_steps import filter_step, function_step
from prep.cleaning.filters import FILTERS
from prep.cleaning.steps import DocumentBatch, run_steps
from prep.core.settings import parse_settings
from prep.text import corpus
from prep.text.batch import Batch
from prep.text.readers import framing


@pytest.fixture
def small_units(monkeypatch):
    monkeypatch.setattr(framing, "BATCH_BYTES", 20_000)
    monkeypatch.setattr(corpus, "SMALL_FILE", 0)
    monkeypatch.setattr(scan, "UNIT_BYTES", 50_000)
    monkeypatch.setattr(scan, "PART_BYTES", 25_000)


def page(rng, words=100):
    return " ".join(f"w{rng.randrange(10**6)}" for _ in range(words))


def edited(rng, text, share):
    """Replace the last words, so that the 5-grams have about this similarity."""
    words = text.split()
    changed = round((len(words) - 4) * (1 - share) / (1 + share))
    return " ".join([*words[: len(words) - changed], page(rng, changed)]).strip()


def pages_with_copies(count, seed=0):
    rng, rows = random.Random(seed), []
    for _ in range(count):
        copy = rows and rng.random() < 0.4
        rows.append(edited(rng, rng.choice(rows), rng.choice([1, 0.95, 0.6])) if copy else page(rng))
    return rows


def similarity(first, second):
    a, b = ({tuple(w[at : at + 5]) for at in range(len(w) - 4)} for w in (first.split(), second.split()))
    return len(a & b) / len(a | b)


def clean(path="in", out="out", **keys):
    dataset = {"path": path, **keys.pop("dataset", {})}
    return next(iter(prep.run("clean", dataset=dataset, out=out, **{"tracking": "none", **keys})), None)


def table(folder):
    return pq.read_table(sorted(Path(folder).glob("*.parquet")))


def kept(out="out"):
    return table(f"{out}/kept").to_pylist()


def removed(out="out"):
    return table(f"{out}/removed").to_pylist()


def duplicates(out="out"):
    return {each["row"]: each["kept_row"] for each in removed(out)}


def batch(texts, **options):
    texts = pa.array(texts, pa.large_string())
    return Batch(texts, 0, **{"columns": pa.table({"score": range(len(texts)), "text": texts})} | options)


def filters(*names, **keys):
    """Make the Steps of filters, with these keys or the defaults."""
    return [
        filter_step(name, parse_settings(FILTERS[name], keys)) if name in FILTERS else function_step(name)
        for name in names
    ]


def judged(steps, given):
    """Return for each row the reason and the rule that removed it, or None, and the texts that are kept."""
    documents = DocumentBatch(given if isinstance(given, Batch) else batch(given))
    rules = [None, *((step.reason, rule) for step in steps for rule in step.rules)]
    return [rules[number] for number in run_steps(steps, documents).rules], documents.texts
