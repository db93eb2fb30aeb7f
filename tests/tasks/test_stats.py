import gzip
import json
import random
import re
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest

import prep
from prep.core.errors import PrepError
from prep.core.quantities import parse_count
from prep.text import scanning
from prep.text.readers import framing, plain
from prep.tokens import counting
from tests.corpora import gpt2, texts, write_jsonl, write_parquet
from tests.crawls_made import crawl


def stats(out="out", **keys):
    prep.run("stats", out=out, tracking="none", **keys)
    return json.loads(Path(out, "stats.json").read_text())


def counts(rows):
    tokens = sum(len(gpt2().encode_ordinary(text)) for text in rows)
    return {"documents": len(rows), "bytes": len("".join(rows).encode()), "tokens": tokens}


def by_group(found):
    return {each.pop("group"): each for each in found}


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_groups_have_tiktokens_counts(kind, monkeypatch):
    monkeypatch.setattr(framing, "BATCH_BYTES", 5000)
    rows, rng = [f"{text} é<|endoftext|>" for text in texts(200)] + [""], random.Random(0)
    meta = [{"lang": rng.choice(["en", "<de>", None])} for _ in rows]
    write_parquet("a.parquet", rows, 30, meta=meta, other=range(len(rows)))
    write_jsonl("a.jsonl", [{"text": text, "meta": each} for text, each in zip(rows, meta, strict=True)])
    found = stats(dataset={"path": f"a.{kind}"}, by="meta.lang", workers=2)
    assert [each["tokens"] for each in found] == sorted((each["tokens"] for each in found), reverse=True)
    assert by_group(found) == {
        lang: counts([text for text, each in zip(rows[:-1], meta, strict=False) if each["lang"] == lang])
        for lang in ("en", "<de>", None)
    }


def test_each_source_has_its_own_column_and_condition():
    rows = texts(60)
    write_parquet("web.parquet", rows[:20], score=pa.array([1.0, 2.0] * 10))
    write_jsonl("code.jsonl", [{"text": "no", "body": text, "score": 2} for text in rows[20:50]])
    Path("a.warc.gz").write_bytes(crawl(["A page."]))
    sources = {
        "low": {"path": "web.parquet", "where": "score < 2"},
        "high": {"path": "web.parquet", "where": "score >= 2"},
        "my-code": {"path": "code.jsonl", "column": "body"},
        "pages": "a.warc.gz",
    }
    own = dict(zip(sources, map(counts, [rows[:20:2], rows[1:20:2], rows[20:50], ["A page."]]), strict=True))
    assert by_group(stats(sources=sources)) == {
        name: own[name] | {"sources": {name: own[name]}} for name in own
    }
    found = by_group(stats("by_score", sources=sources, by="score"))
    assert found[2]["sources"] == {name: own[name] for name in ("high", "my-code")}
    assert found[None]["sources"] == {"pages": own["pages"]} and len(found) == 3
    with pytest.raises(PrepError, match="sources was"):
        stats(sources=dict(reversed(sources.items())))


def test_plain_text_is_counted_by_its_path_whatever_its_length(monkeypatch):
    monkeypatch.setattr(plain, "LONG_TEXT", 2000)
    monkeypatch.setattr(counting, "_LONG_ROW", 100)
    monkeypatch.setattr(counting, "_FRAGMENT", 37)
    files = {"a.py": "x = 'é'\n" * 50, "lib/b.py": "y = 2\n", "lib/long.py": "\n".join(texts(50))}
    for name, text in files.items():
        Path("src", name).parent.mkdir(exist_ok=True)
        Path("src", name).write_text(text)
    found = stats(dataset={"path": "src/**/*.py"}, by="path")
    assert by_group(found) == {name: counts([text]) for name, text in files.items()}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"dataset": "a.jsonl", "by": "langs"}, "none of the source's columns.*Did you mean lang"),
        ({"dataset": "a.jsonl", "by": "tags"}, "single values"),
        ({"dataset": "a.jsonl", "by": "text"}, "over 3 values"),
        ({"dataset": "a.jsonl", "sources": {"a": "a.jsonl"}}, "do not apply to `sources`"),
        ({"sources": "a.jsonl"}, "expected named sources"),
        ({"sources": {"a": {"where": "x > 1"}}}, "sources.a.path="),
        ({"sources": {"a": {"path": "a.jsonl", "colum": "x"}}}, "sources.a.colum. Did you mean column"),
        ({"sources": {"a": {"path": "a.jsonl", "weight": 1}}}, "is for task=sft"),
        ({"sources": {"a": {"path": "a.jsonl", "column": "x"}}}, "set sources.a.column to"),
        ({"sources": {"a": {"path": "a.jsonl", "where": "x > 1"}}}, "sources.a.where cannot be applied"),
    ],
)
def test_a_mistake_names_its_key(keys, words, monkeypatch):
    monkeypatch.setattr(counting, "MAX_GROUPS", 3)
    write_jsonl("a.jsonl", [{"text": text, "lang": "en", "tags": ["a"]} for text in texts(9)])
    with pytest.raises(PrepError, match=words):
        stats(**keys)


def test_a_bad_row_stops_the_job_which_then_goes_on_from_there(monkeypatch):
    monkeypatch.setattr(framing, "BATCH_BYTES", 2000)
    monkeypatch.setattr("prep.text.corpus.SMALL_FILE", 0)
    monkeypatch.setattr(scanning, "PART_SECONDS", 60)
    with write_jsonl("a.jsonl", rows := texts(100)).open("a") as file:
        file.write("{broken\n")
    with pytest.raises(PrepError, match=r"row 100 \(line 101\)"):
        stats(dataset="a.jsonl")
    seen, count = Counter(), counting.count_rows
    monkeypatch.setattr(counting, "count_rows", lambda *given: seen.update(["batch"]) or count(*given))
    assert stats(dataset="a.jsonl", on_error="skip") == [{"group": "all", **counts(rows)}]
    assert seen["batch"] <= 2


@pytest.mark.parametrize("name", ["small.jsonl", "large.parquet", "large.jsonl.gz"])
def test_the_dry_run_of_tokenize_estimates_the_tokens(name, capsys, monkeypatch):
    monkeypatch.setattr(framing, "BATCH_BYTES", 1 << 20)
    rows, times = [f"{n} {text}" for n, text in enumerate(texts(2000))], 1 if "small" in name else 60
    data = write_jsonl("small.jsonl", rows).read_bytes()
    write_parquet("large.parquet", rows * times)
    Path("large.jsonl.gz").write_bytes(gzip.compress(data * times, 1))
    prep.run("tokenize", dataset=name, tokens="1B", dry_run=True, out="out", tracking="none")
    printed = capsys.readouterr().out
    estimate = parse_count(re.search(r"tokens about (\S+) in the source", printed)[1].replace(",", ""))
    assert estimate == pytest.approx(times * (counts(rows)["tokens"] + len(rows)), rel=0.1)
    assert "allow_short" in printed and not Path("out").exists()
