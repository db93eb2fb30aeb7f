"""clean on one core beside datatrove and rensa, its memory and time at ten times the input, and two ranks."""

import json
import os
import random
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.corpus import document_groups
from benchmarks.measure import Bench, Command, Row
from benchmarks.ranks import two_ranks

GROUPS, ITEMS, COPIES = 100, 100_000, 1_000_000
FILTERS = "filters=gopher_quality,gopher_repetition,c4,fineweb"


def rows(bench: Bench) -> Iterator[Row]:
    groups = max(1, round(GROUPS * bench.scale))
    corpus, sample = _corpus(bench, groups), _corpus(bench, 1)
    size, sample_size = _megabytes(corpus), _megabytes(sample)
    against = f"against={_benchmark(bench, sample)}"

    def one_core(command: Command) -> Command:
        return ["taskset", "-c", str(min(os.sched_getaffinity(0))), *command]

    def job(folder: Path, *keys: str) -> Command:
        return bench.prep("task=clean", f"dataset.path={folder}", *keys)

    bench.once(job(sample, FILTERS, "dedup=near", against))  # compiles the loops
    for name, key in ("filters", FILTERS), ("near duplicates", "dedup=near"):
        [ours] = bench.best(one_core(job(corpus, key)))
        bench.once(one_core(bench.peer("datatrove_clean", name, sample, bench.out)))
        rate, theirs = size / ours.seconds, sample_size / float((bench.out / "seconds").read_text())
        case, beside = f"clean of {size:,.0f} MB on one core: {name}", f"datatrove, {theirs:.2f} MB/s"
        yield Row(case, f"{rate:.0f} MB/s", beside, rate / theirs, "× as fast", at_least=100)

    bench.once(one_core(bench.peer("signatures", sample, bench.out)))
    rates = {
        name: sample_size / each for name, each in json.loads((bench.out / "seconds").read_text()).items()
    }
    for start in "text", "hashes":
        rate, theirs = rates[f"prep from {start}"], rates[f"rensa from {start}"]
        beside = f"rensa, {theirs:,.0f} MB/s"
        yield Row(f"signatures from {start}", f"{rate:.0f} MB/s", beside, rate / theirs, "× as fast")

    yield from contamination(bench, corpus, against)

    small, large = (
        bench.once(job(each, FILTERS, "dedup=near", against))
        for each in (corpus, _corpus(bench, 10 * groups))
    )
    case = f"every step, {10 * size / 1000:.1f} GB on all cores"
    beside = f"a tenth, {small.seconds:.1f} s"
    yield Row(case, f"{large.seconds:.0f} s", beside, large.seconds / small.seconds, "× the time", at_most=11)
    beside = f"a tenth, {small.megabytes:.0f} MB"
    yield Row(f"{case}: memory", f"{large.megabytes:.0f} MB", beside, large.megabytes, "MB", at_most=600)

    yield from two_ranks(bench, "clean", f"dataset.path={_corpus(bench, 10 * groups)}", FILTERS, "dedup=near")

    yield from adding(bench, groups)
    yield from huge_documents(bench)

    count = round(COPIES * bench.scale)
    for kind in "exact", "near":
        small, large = (
            bench.once(job(_copies(bench, kind, each), "dedup=near")) for each in (count // 10, count)
        )
        ours, beside = (f"{each.seconds:.1f} s, {each.megabytes:.0f} MB" for each in (large, small))
        ratio = large.seconds / small.seconds
        yield Row(
            f"{count:,} {kind} copies of one page",
            ours,
            f"a tenth, {beside}",
            ratio,
            "× the time",
            at_most=11,
        )


def contamination(bench: Bench, corpus: Path, against: str) -> Iterator[Row]:
    """Compare, in CPU time, with reading alone and with the least that a job does which writes the rows too."""
    job = bench.prep("task=clean", f"dataset.path={corpus}", "workers=1")
    peers = bench.peer("read_parquet", corpus), bench.peer("copy_parquet", corpus, bench.out)
    checked, copied, read, floor = (each.cpu_seconds for each in bench.best([*job, against], job, *peers))
    case, added = f"contamination, {ITEMS * bench.scale:,.0f} items", checked - copied
    ours, beside = f"{checked:.1f} CPU s", f"clean without it, {copied:.1f} CPU s"
    yield Row(f"{case}: what it adds", ours, beside, _megabytes(corpus) / added, "MB per CPU s", at_least=100)
    reading, copying = f"reading alone, {read:.1f} CPU s", f"reading and writing alone, {floor:.1f} CPU s"
    yield Row(f"{case}: the whole job", ours, reading, read / checked, "× the rate", at_least=0.5)
    yield Row(f"{case}: the whole job", ours, copying, floor / checked, "× the rate")
    yield Row(copying, "", reading, read / floor, "× the rate")


def adding(bench: Bench, groups: int) -> Iterator[Row]:
    """Add a hundredth, of which every 20th document repeats one of the corpus. CPU time, less an empty job's."""
    corpus, added = _corpus(bench, groups), _addition(bench, groups)
    tiny = bench.built(
        "one-row", lambda folder: pq.write_table(pa.table({"text": ["a"]}), folder / "a.parquet")
    )
    for kind in "exact", "near":
        job = bench.prep("task=clean", f"dedup={kind}")
        start = min(bench.once([*job, f"dataset.path={tiny}"]).cpu_seconds for _ in range(2))
        whole = bench.once([*job, f"dataset.path={corpus}"]).cpu_seconds
        shutil.rmtree(earlier := bench.work / "earlier", ignore_errors=True)
        bench.out.rename(earlier)
        command = [*job, f"dataset.path={added}", f"dedup_against={earlier}"]
        more = min(bench.once(command).cpu_seconds for _ in range(2))
        case, beside = f"adding 1% with dedup={kind}", f"all of it, {whole:.1f} CPU s; no rows, {start:.2f}"
        yield Row(case, f"{more:.2f} CPU s", beside, 100 * (more - start) / (whole - start), "%", at_most=2)


def _addition(bench: Bench, groups: int) -> Path:
    def build(folder: Path) -> None:
        rng, tables = np.random.default_rng(1), document_groups(bench)
        texts = [text for _ in range(-(-groups // 100)) for text in _rewritten(next(tables)["text"], rng)]
        texts, files = texts[: 10 * groups], sorted(_corpus(bench, groups).iterdir())
        for row in range(19, len(texts), 20):
            file = pq.ParquetFile(files[rng.integers(len(files))])
            old = file.read_row_group(rng.integers(file.num_row_groups))["text"]
            texts[row] = old[rng.integers(len(old))].as_py() + " Read more." * (row % 40 == 19)
        pq.write_table(pa.table({"text": texts}), folder / "added.parquet", 1000)

    return bench.built(f"addition-{groups}", build)


def huge_documents(bench: Bench) -> Iterator[Row]:
    def build(folder: Path) -> None:
        rng, tables = np.random.default_rng(2), document_groups(bench)
        text = ""
        with pq.ParquetWriter(folder / "rows.parquet", pa.schema({"text": pa.string()})) as writer:
            for number in range(4):
                text = f"{text} The end." if number == 3 else ""
                while len(text) < 50e6 * bench.scale:
                    text += "\n".join(_rewritten(next(tables)["text"], rng))[: round(2.5e6 * bench.scale)]
                writer.write_table(pa.table({"text": [text]}))

    for key in "dedup=near", FILTERS:
        job = bench.once(bench.prep("task=clean", f"dataset.path={bench.built('huge', build)}", key))
        case = f"documents of {50 * bench.scale:.0f} MB, {key.partition('=')[0]}"
        yield Row(case, f"{job.cpu_seconds:.1f} CPU s", "", job.megabytes, "MB", at_most=600)


def _megabytes(folder: Path) -> float:
    footers = map(pq.read_metadata, folder.iterdir())
    return (
        sum(each.row_group(n).total_byte_size for each in footers for n in range(each.num_row_groups)) / 1e6
    )


def _corpus(bench: Bench, groups: int) -> Path:
    """Groups of 1,000 documents with random letters in most long words. Every 20th is a near duplicate."""

    def build(folder: Path) -> None:
        rng, tables = np.random.default_rng(0), document_groups(bench)
        for first in range(0, groups, 25):
            made = [_rewritten(next(tables)["text"], rng) for _ in range(min(25, groups - first))]
            texts = [text for group in made for text in group]
            for row in range(19, len(texts), 20):
                texts[row] = f"{texts[rng.integers(row)]} Share this page."
            table = pa.table({"text": texts})
            pq.write_table(table, folder / f"part-{first:05d}.parquet", 1000, use_dictionary=False)

    return bench.built(f"distinct-{groups}", build)


def _rewritten(column: pa.ChunkedArray, rng: np.random.Generator) -> list[str]:
    # datatrove takes a carriage return for text, and would reject most such documents at its first rule.
    texts = pc.replace_substring(column, "\r\n", "\n").cast(pa.large_string()).combine_chunks()
    data = np.frombuffer(texts.buffers()[2], np.uint8).copy()
    letter = data - ord("a") < 26
    places = np.flatnonzero(letter[:-4] & letter[1:-3] & letter[2:-2] & letter[3:-1] & letter[4:]) + 4
    places = places[rng.random(len(places)) < 0.25]
    data[places] = rng.integers(ord("a"), ord("z") + 1, len(places))
    return pa.Array.from_buffers(
        texts.type, len(texts), [*texts.buffers()[:2], pa.py_buffer(data)]
    ).to_pylist()


def _benchmark(bench: Bench, sample: Path) -> Path:
    """Items of 20 to 100 words. One in 1,000 is from the corpus, and the others are its words in random order."""

    def build(folder: Path) -> None:
        rng = random.Random(0)
        documents = [
            text.split() for text in pq.read_table(next(sample.glob("*.parquet")))["text"].to_pylist()
        ]
        words = [word for document in documents for word in document]
        items = [
            " ".join(
                rng.choices(words, k=rng.randint(20, 100)) if number % 1000 else rng.choice(documents)[:60]
            )
            for number in range(round(ITEMS * bench.scale))
        ]
        pq.write_table(pa.table({"question": items}), folder / "items.parquet", 10_000)

    return bench.built("items", build) / "items.parquet"


def _copies(bench: Bench, kind: str, count: int) -> Path:
    def build(folder: Path) -> None:
        page = next(text for text in next(document_groups(bench))["text"].to_pylist() if len(text) > 1000)[
            :1000
        ]
        with pq.ParquetWriter(folder / "rows.parquet", pa.schema({"text": pa.string()})) as writer:
            for first in range(0, count, 2000):
                numbers = range(first, min(count, first + 2000))
                writer.write_table(
                    pa.table({"text": [f"{page} {n}" if kind == "near" else page for n in numbers]})
                )

    return bench.built(f"{kind}-copies-{count}", build)
