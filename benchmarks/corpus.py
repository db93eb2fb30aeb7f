"""Large text inputs: a small corpus's documents, repeated in new orders."""

import itertools
import json
import os
import random
import re
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from isal import igzip

from benchmarks.measure import Bench

FILES = 40


def document_groups(bench: Bench) -> Iterator[pa.Table]:
    paths = sorted(bench.corpus.rglob("*.parquet"))
    if not paths:
        raise SystemExit(f"{bench.corpus} holds no parquet. Name a folder of it with --corpus.")
    table = pa.concat_tables(pq.read_table(path, columns=["text"]) for path in paths).combine_chunks()
    rng = np.random.default_rng(0)
    while True:
        yield table.take(rng.choice(len(table), 1000, replace=len(table) < 1000))


def parquet(bench: Bench, size: float = 4e9, files: int = FILES) -> Path:
    """Snappy, with 1,000 rows a group. `size` is on disk."""

    def build(folder: Path) -> None:
        groups = document_groups(bench)
        for number in range(files):
            with open(folder / f"part-{number}.parquet", "wb") as file:
                first = next(groups)
                with pq.ParquetWriter(
                    file, first.schema, compression="snappy", use_dictionary=False
                ) as writer:
                    writer.write_table(first)
                    while file.tell() < size * bench.scale / files:
                        writer.write_table(next(groups))

    return bench.built(f"parquet-{size:g}-{files}", build)


def with_new_words(bench: Bench, size: float, files: int) -> Path:
    """The text of `parquet` with random letters in one word of 30, so that a word cache never stops missing."""

    def build(folder: Path) -> None:
        rng = np.random.default_rng(0)
        for path in sorted(source.iterdir()):
            texts = pq.read_table(path)["text"].cast(pa.large_string()).combine_chunks()
            data = np.frombuffer(texts.buffers()[2], np.uint8).copy()
            # About one place in six begins five lower-case letters, and a word takes six bytes.
            places = rng.integers(len(data) - 5, size=len(data) // 30)[:, None] + np.arange(5)
            places = places[(data[places] - ord("a") < 26).all(axis=1)]
            data[places] = rng.integers(ord("a"), ord("z") + 1, places.shape)
            new = pa.Array.from_buffers(texts.type, len(texts), [*texts.buffers()[:2], pa.py_buffer(data)])
            pq.write_table(pa.table({"text": new}), folder / path.name, 1000, use_dictionary=False)

    source = parquet(bench, size, files)
    return bench.built(f"new-words-{size:g}-{files}", build)


def code(bench: Bench, size: float = 7.5e8) -> Path:
    """The Python files of the installed packages, each once, up to `size` bytes."""

    def build(folder: Path) -> None:
        paths = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
        random.Random(0).shuffle(paths)
        texts: dict[str, None] = {}
        left = size * bench.scale
        for path in paths:
            if left > 0 and (text := path.read_text(errors="replace")) not in texts:
                texts[text], left = None, left - len(text)
        pq.write_table(pa.table({"text": list(texts)}), folder / "part-0.parquet", 200, use_dictionary=False)

    return bench.built("code", build)


def numbered_lines(bench: Bench, count: int) -> Path:
    """Short rows, each with a word that no other has."""

    def build(folder: Path) -> None:
        with pq.ParquetWriter(folder / "lines.parquet", pa.schema({"text": pa.string()})) as writer:
            for first in range(0, count, 10**6):
                numbers = pa.array(np.arange(first, min(count, first + 10**6))).cast(pa.string())
                writer.write_table(pa.table({"text": pc.binary_join_element_wise("line", numbers, " ")}))

    return bench.built("numbered-lines", build)


def without_spaces(bench: Bench, size: float = 1e7) -> Path:
    """The corpus with an ideograph for each word. As in Chinese, a tokenizer's words are then whole phrases."""

    def build(folder: Path) -> None:
        def ideograph(word: re.Match[str]) -> str:
            return chr(0x4E00 + zlib.crc32(word[0].strip().encode()) % 6000)

        texts, left = [], size * bench.scale
        for text in (text for table in document_groups(bench) for text in table["text"].to_pylist()):
            texts.append(re.sub(r" ?\w+", ideograph, text))
            if (left := left - len(texts[-1].encode())) <= 0:
                break
        pq.write_table(pa.table({"text": texts}), folder / "part-0.parquet", 1000)

    return bench.built("without-spaces", build)


def first_files(bench: Bench, count: int) -> Path:
    def build(folder: Path) -> None:
        for number in range(count):
            os.link(whole / f"part-{number}.parquet", folder / f"part-{number}.parquet")

    whole = parquet(bench)
    return bench.built(f"first-{count}", build)


def jsonl(bench: Bench, files: int, gzipped: bool, size: float = 2e9) -> Path:
    """`size` is before compression."""

    def build(folder: Path) -> None:
        tables = itertools.islice(document_groups(bench), 50)
        blocks = itertools.cycle(
            "".join(json.dumps(row) + "\n" for row in t.to_pylist()).encode() for t in tables
        )
        for number in range(files):
            path, left = folder / f"part-{number}.jsonl{'.gz' * gzipped}", size * bench.scale / files
            with (igzip.open if gzipped else open)(path, "wb") as file:
                while left > 0:
                    left -= file.write(next(blocks))

    return bench.built(f"jsonl-{files}{'-gz' * gzipped}", build)
