"""Once val is full, the consumer of ranks places whole batches by their counts."""

import random

import pytest

from prep.engine import stream
from prep.text import corpus
from prep.text.readers import framing
from prep.tokens.encoding import stored
from prep.tokens.output import TokenOutput
from tests.corpora import contents, texts, tokenize, write_jsonl

ROWS = random.Random(0).choices([*texts(300, words=12), "", "A full. Stop."], k=1500)


@pytest.mark.parametrize(
    "keys",
    [
        {"format": "megatron", "tokenizer": {"eos": 13}},
        {"format": "olmo", "shard_tokens": 4000, "tokens": 12_000},
        {"format": "llmc", "shard_tokens": 4000, "val_tokens": 0},
    ],
    ids=str,
)
def test_batches_placed_by_their_counts_give_the_bytes_and_stats_of_one_process(keys, monkeypatch):
    monkeypatch.setattr(framing, "BATCH_BYTES", 1500)
    monkeypatch.setattr(corpus, "SMALL_FILE", 0)
    monkeypatch.setattr(stream, "CHECKPOINT_SECONDS", 0)
    write_jsonl("in.jsonl", ROWS)
    keys, write, read = {"val_tokens": 100, "val_every": 5, "workers": 1} | keys, TokenOutput.write, []

    def rank(number, **more):
        return tokenize("in.jsonl", layout={"rank": number, "world_size": 2}, **keys | more)

    def dying(self, *arguments):
        if self.counts["train"].tokens > 1500:
            raise KeyboardInterrupt
        write(self, *arguments)

    # Ranks that run in turn know val only from an earlier attempt.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TokenOutput, "write", dying)
        rank(0, tokens=2500), rank(1, tokens=2500)
    rows_of = stored.StoredRows.read
    monkeypatch.setattr(stored.StoredRows, "read", lambda self: read.append(self.rows) or rows_of(self))
    made = rank(1) or rank(0) or rank(1)
    assert made.stats == tokenize("in.jsonl", "one", **keys).stats and contents("out") == contents("one")
    assert sum(read) < len(ROWS) / 5
