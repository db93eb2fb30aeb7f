"""`hash=blocks`, and the threads that write large pieces."""

import os
from hashlib import sha256
from pathlib import Path

import pytest

import prep
from prep import PrepError
from prep.engine import manifest as hashes
from prep.engine import stream, workfile
from prep.text.readers import framing
from prep.tokens.output import TokenOutput
from tests.corpora import contents, texts, tokenize, write_jsonl
from tests.engine.test_workfile import blocks_hash
from tests.inspection.made import faults, patch
from tests.token_readers import FORMATS

BLOCK = 3000


@pytest.fixture(autouse=True)
def source(monkeypatch):
    monkeypatch.setattr(hashes, "BLOCK", BLOCK)
    monkeypatch.setattr(framing, "BATCH_BYTES", 5000)
    monkeypatch.setattr(stream, "CHECKPOINT_SECONDS", 0)
    write_jsonl("in/a.jsonl", texts(600))


def recorded(made):
    return {entry.path: entry.sha256 for entry in made.files}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.slow
def test_threads_write_the_same_bytes_and_the_hashes_are_those_of_the_manual(format, monkeypatch, encoded):
    keys, write = {"format": format, "shard_tokens": 8000, "val_every": 7, "workers": 3}, TokenOutput.write
    plain, files = tokenize("in", "plain", **keys), contents("plain")
    assert recorded(plain) == {name: sha256(data).hexdigest() for name, data in files.items()}

    def dying(self, *arguments):
        if self.counts["train"].documents > 400:
            raise KeyboardInterrupt
        write(self, *arguments)

    monkeypatch.setattr(workfile, "_WORTH_A_THREAD", 16)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(TokenOutput, "write", dying)
        tokenize("in", hash="blocks", **keys)
    encoded.clear()
    made = tokenize("in", hash="blocks", **keys)
    assert (contents("out"), len(encoded) < 300) == (files, True)
    assert recorded(made) == {name: blocks_hash(data, BLOCK) for name, data in files.items()}


def test_an_artifact_with_block_hashes_is_verified_reused_mixed_and_repaired(encoded):
    made, good = tokenize("in", hash="blocks"), contents("out")
    assert recorded(made)["train.bin"].startswith("blocks-4MiB:")
    os.utime("out/train.bin", (1, 1))
    encoded.clear()
    assert (faults("out"), tokenize("in", hash="blocks").created, encoded) == ([], made.created, [])
    prep.run("mix", inputs="out", out="mixed", tracking="none")
    assert contents("mixed") == good
    with pytest.raises(PrepError, match="hash"):
        tokenize("in")
    patch(Path("out/train.bin"), 2 * BLOCK, b"\1\1\1\1")
    assert faults("out") == ["train.bin: its sha256 is not the one in its manifest"]
    tokenize("in", hash="blocks")
    assert contents("out") == good
