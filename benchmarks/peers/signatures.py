"""Times 128 MinHash values of word 5-grams: prep's loops, and rensa from text and from 5-grams hashed by prep."""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from rensa import RMinHash

from prep.cleaning.minhash import gram_set, signatures
from prep.cleaning.words import word_hashes
from prep.core.arrays import bounds_of, text_bytes

folder, out = sys.argv[1:]
texts = pq.read_table(folder)["text"].cast(pa.large_string()).combine_chunks()
strings, words = texts.to_pylist(), word_hashes(text_bytes(texts))
grams = [gram_set(words.row(row)) for row in range(len(texts))]
flat, offsets = np.concatenate(grams), bounds_of(list(map(len, grams))).astype(np.uint64)


def shingles(text: str) -> list[str]:
    found = re.findall(r"\w+", text.lower())
    return list(map(" ".join, zip(*(found[at:] for at in range(5)), strict=False)))


jobs = {
    "prep from text": lambda: signatures(word_hashes(text_bytes(texts))),
    "rensa from text": lambda: RMinHash.digest_matrix_from_token_sets(list(map(shingles, strings)), 128, 0),
    "prep from hashes": lambda: signatures(words),
    "rensa from hashes": lambda: RMinHash.digest_matrix_from_flat_token_hashes(flat, offsets, 128, 0),
}
seconds = {}
for name, job in [*jobs.items()] * 3:
    started = time.perf_counter()
    job()
    seconds[name] = min(seconds.get(name, np.inf), time.perf_counter() - started)
Path(out, "seconds").write_text(json.dumps(seconds))
