import errno
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest

from prep.engine import manifest as hashes
from prep.engine import workfile


@pytest.fixture
def file(tmp_path, monkeypatch):
    """Its first sync fails. As on Linux, the later ones hear nothing of that."""
    errors = [OSError(errno.EIO, "lost")]

    def sync(descriptor):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(workfile, "_WRITEBACK", 1)
    monkeypatch.setattr(workfile, "_SYNC_AHEAD", 1)
    monkeypatch.setattr(os, "fsync", sync)
    made = workfile.WorkFile("a", tmp_path / "a")
    yield made
    made.close()


@pytest.mark.parametrize("writes", [1, 50])
def test_a_write_lost_in_an_early_sync_fails_the_file(file, writes):
    with pytest.raises(OSError, match="lost"):
        for _ in range(writes):
            file.write(b"data")
        file.seal()


def test_a_rerun_cannot_go_on_from_such_a_file(file):
    file.write(b"data")
    file.close()
    assert not file.path.exists()


def pieces(seed):
    rng = random.Random(seed)
    return [rng.randbytes(rng.choice([1, 7, 16, 32, 50, 100])) for _ in range(rng.randrange(1, 60))]


def blocks_hash(data, size):
    """The definition in the manual."""
    if len(data) <= size:
        return sha256(data).hexdigest()
    digests = b"".join(sha256(data[at : at + size]).digest() for at in range(0, len(data), size))
    return f"blocks-4MiB:{sha256(digests).hexdigest()}"


@pytest.mark.parametrize("seed", range(20))
def test_a_hash_of_blocks_does_not_depend_on_threads_or_on_how_the_data_arrives(seed, monkeypatch):
    monkeypatch.setattr(hashes, "BLOCK", 32)
    with ThreadPoolExecutor(3) as pool:
        states, data = [hashes.BlockHash(), hashes.BlockHash(pool)], b""
        for number, piece in enumerate([b"", *pieces(seed)]):
            data += piece
            for state in states:
                state.update(piece)
                assert number % 3 or state.hexdigest() == blocks_hash(data, 32)
        assert {state.hexdigest() for state in states} == {blocks_hash(data, 32)}


def test_pieces_that_threads_write_out_of_order_land_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(workfile, "_WORTH_A_THREAD", 16)
    made, second_begun = workfile.WorkFile("a", tmp_path / "a", writers=3), threading.Event()
    made.write_later(20, lambda: second_begun.wait(10) and b"a" * 20)
    made.write_later(20, lambda: second_begun.set() or b"b" * 20)
    for piece in pieces(0):
        made.write_later(len(piece), lambda piece=piece: piece)
    entry, data = made.seal(), b"a" * 20 + b"b" * 20 + b"".join(pieces(0))
    assert (made.path.read_bytes(), entry.bytes, entry.sha256) == (data, len(data), sha256(data).hexdigest())


def test_a_write_that_fails_on_another_thread_fails_the_file(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(os, "pwrite", full)
    made = workfile.WorkFile("a", tmp_path / "a")
    made.write_later(1 << 20, lambda: bytes(1 << 20))
    with pytest.raises(OSError, match="No space left"):
        made.seal()
