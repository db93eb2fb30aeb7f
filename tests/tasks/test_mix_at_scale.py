"""What a large mix does, with its sizes shrunk: windows, spills, pieces on ranks, and unfinished work."""

import contextlib
import os
import random
import re
import shutil
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import prep
from prep import PrepError
from prep.engine import executor, parts, sorted_parts, sorting
from prep.engine.stage import Stage
from prep.tokens import offset_index
from prep.tokens.mixing import chunks, dedup, partitioned, reading, selection, shuffle
from prep.tokens.mixing import mix as mixing
from tests.corpora import contents, tokenize, write_jsonl
from tests.engine.together import at_once
from tests.tasks.test_mix import mix
from tests.token_readers import documents
from tests.tokens.plain_mix import TooSmall, plain_mix

pytestmark = pytest.mark.slow

SIZES = {"a": (300, "nanogpt"), "b": (160, "llmc"), "c": (30, "megatron")}
PATHS = [
    {"shuffle": True},
    {"dedup": True},
    {"shuffle": True, "dedup": True},
    {"sample": "random", "dedup": True},
]


def make_corpora(root, vals_apart):
    """Make inputs with few lengths and few texts, so that ties and duplicates are common."""
    rng, held = random.Random(0), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(offset_index, "STEP", 100)
        for name, (count, format) in SIZES.items():
            rows = [f"d {rng.randrange(90)}" + " x" * rng.choice([0, 0, 1, 7, 7, 40]) for _ in range(count)]
            rows[::7] = [f"val {n} {text}" if vals_apart else text for n, text in enumerate(rows[::7])]
            keys = {"format": format, "val_every": 7, "shard_tokens": 500}
            tokenize(write_jsonl(root / f"{name}.jsonl", rows), root / name, **keys)
            held[root / name] = {split: documents(root / name, split, format) for split in ("val", "train")}
    return held


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    return make_corpora(tmp_path_factory.mktemp("corpora"), True)


@pytest.fixture(scope="module")
def overlapping(tmp_path_factory):
    """Here the val of each input has documents that are in the train of another."""
    return make_corpora(tmp_path_factory.mktemp("overlapping"), False)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(reading, "BLOCK", 200)
    monkeypatch.setattr(reading, "UNIT_TOKENS", 700)
    monkeypatch.setattr(sorting, "RUN_BYTES", 3000)
    monkeypatch.setattr(sorting, "SECTION_BITS", 2)
    monkeypatch.setattr(sorted_parts, "SLICE_BYTES", 6000)
    monkeypatch.setattr(sorted_parts, "FAN_IN", 4)
    monkeypatch.setattr(chunks, "DOCUMENTS", 16)
    monkeypatch.setattr(dedup, "BLOCK", 50)
    monkeypatch.setattr(offset_index, "STEP", 300)
    monkeypatch.setattr(
        mixing, "_tokenizer", lambda record: (record, str)
    )  # loading it takes longer than a mix


def random_keys(rng, count):
    keys = {name: rng.random() < 0.5 for name in ("shuffle", "dedup", "repeat")}
    keys |= {"seed": rng.randrange(9), "sample": rng.choice(["first", "first", "random"])}
    keys |= {"val": rng.choice(["blend", "each"]), "val_tokens": rng.choice([None, None, 0, 1, 150])}
    keys["tokens"] = rng.choice([None, 1, rng.randrange(1, 600), rng.randrange(1, 6000)])
    keys["weights"] = rng.choice(
        [[], [1] * count, [0.7] + [rng.choice([0, 0.1, 3]) for _ in range(count - 1)]]
    )
    skips = [
        rng.choice([0, rng.randrange(300), rng.randrange(3000)]) for _ in range(rng.choice([0, 1, count]))
    ]
    if rng.random() < 0.3:
        keys |= {
            "weights": [],
            "epochs": [2.5, *rng.choices([0, 0.3, 1, 2], k=count - 1)][:: rng.choice([1, -1])],
        }
    return keys | {"skip_tokens": skips if any(skips) else []}


@pytest.mark.parametrize("divided", [False, True], ids=["streamed", "divided"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("MIX_CASES", 30))))
def test_any_mix_equals_the_plain_one(corpora, overlapping, seed, divided, monkeypatch):
    if divided:  # in one process, which is quicker than ranks
        monkeypatch.setattr(mixing, "Layout", object)
    rng, corpora = random.Random(seed), overlapping if seed % 3 else corpora
    inputs = rng.sample(list(corpora), rng.choice([1, 2, 3, 3]))
    keys = random_keys(rng, len(inputs))
    monkeypatch.setattr(reading, "BLOCK", rng.choice([30, 200, 5000]))
    monkeypatch.setattr(dedup, "CLAIMS_IN_MEMORY", rng.choice([0, 1000]))
    monkeypatch.setattr(selection, "DEDUP_MARGIN", rng.choice([0.2, 1.25]))
    monkeypatch.setattr(shuffle, "_MARGIN", rng.choice([0.2, 1.1]))
    monkeypatch.setattr(partitioned, "_MARGIN", rng.choice([0.2, 1.02]))
    monkeypatch.setattr(reading, "UNIT_TOKENS", rng.choice([60, 700, 700, 5000]))
    try:
        stats = mix(inputs, workers=rng.choice([1, 3]), **keys).stats
    except PrepError as error:
        assert re.search("too small for its share|leaves nothing|inputs give|epochs give", str(error))
        with contextlib.suppress(
            TooSmall
        ):  # else the plain mix must end because the skip has used up an input
            counts = plain_mix([corpora[each] for each in inputs], keys)[2]
            held = [sum(map(len, corpora[each]["train"])) for each in inputs]
            assert "epochs" in keys or any(
                own["skipped"] == size for own, size in zip(counts, held, strict=True)
            )
        return
    vals, train, counts = plain_mix([corpora[each] for each in inputs], keys)
    assert documents("out", "train") == [list(document) for *_, document in train]
    folders = [f"out/val/{each.name}" for each in inputs] if keys["val"] == "each" else ["out"]
    for folder, val in zip(folders, vals, strict=True):
        found = documents(folder, "val") if Path(folder).exists() else []
        assert found == [list(document) for *_, document in val]
    for path, ours, theirs in zip(inputs, stats["inputs"], counts, strict=True):
        held = sum(map(len, corpora[path]["train"]))
        assert (ours["tokens"], ours["documents"]) == (theirs["tokens"], theirs["documents"])
        assert (ours["epochs"], ours["skipped_epochs"]) == (
            theirs["consumed"] / held,
            theirs["skipped"] / held,
        )
        assert ours["held_out"] == theirs["held_out"]
        assert (ours["duplicates"], ours["val_tokens"]) == (theirs["duplicates"], theirs["val_tokens"])


@pytest.mark.parametrize(
    "keys, format",
    list(zip([{}, *PATHS], ["olmo", "llmc", "megatron", "npy", "nanogpt"], strict=True)),
    ids=str,
)
def test_ranks_share_every_phase_and_the_consumer_reads_no_ids(overlapping, keys, format, monkeypatch):
    keys = keys | {"format": format, "shard_tokens": 500, "val": "each", "workers": 1}
    alone, ranks_of = mix(list(overlapping), "alone", **keys), defaultdict(list)
    create, read, consume, ids_read = Stage.create_scratch, parts.StoredArray.read, executor.consume, []

    def creating(self, name):
        ranks_of[name.rstrip("0123456789")].append(self.job.layout.rank)
        return create(self, name)

    def consuming(*arguments):
        ids_read.append(consumer := threading.get_ident())
        try:
            return consume(*arguments)
        finally:
            ids_read.remove(consumer)

    def reading(self):
        assert threading.get_ident() not in ids_read or self.dtype != "u2" or format != "olmo"
        return read(self)

    monkeypatch.setattr(Stage, "create_scratch", creating)
    monkeypatch.setattr(executor, "consume", consuming)
    monkeypatch.setattr(parts.StoredArray, "read", reading)
    [made] = at_once(monkeypatch, 2, lambda rank: run_rank(list(overlapping), rank, 2, **keys))
    assert contents("out") == contents("alone") and made.stats == alone.stats
    phases = [ranks for name, ranks in ranks_of.items() if name.startswith(partitioned.PREFIX)]
    assert max(map(len, phases)) > 4 and all(abs(ranks.count(0) - ranks.count(1)) <= 1 for ranks in phases)


def run_rank(inputs, rank, world_size, **keys):
    layout = {"rank": rank, "world_size": world_size}
    return prep.run("mix", inputs=inputs, out="out", tracking="none", layout=layout, **keys)


@pytest.mark.parametrize("keys", PATHS, ids=str)
def test_damaged_spills_are_noticed_and_redone_in_one_more_run(corpora, keys, monkeypatch):
    monkeypatch.setattr(reading, "UNIT_TOKENS", 9000)
    mix(list(corpora), "clean", **keys)
    run_rank(list(corpora), 0, 2, **keys)
    for path in Path("out/.prep/tokens").glob("*@*"):
        if not path.name.startswith("journal") and (status := path.stat()).st_size:
            path.write_bytes(b"\xff\xfe" + path.read_bytes()[2:])
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(PrepError, match=r"damaged\. Run the same command again"):
        mix(list(corpora), **keys)
    mix(list(corpora), **keys)
    assert contents("out") == contents("clean")


@pytest.mark.parametrize("change, words", [("more", "changed while"), ("cut", "cut short")])
def test_an_input_that_changes_after_it_was_hashed_is_an_error(corpora, change, words, monkeypatch):
    shutil.copytree(next(iter(corpora)), "a")
    find, ids = dedup.Duplicates.find, np.fromfile("a/train.bin", "<u2")

    def changing(self, streams):
        find(self, streams)
        (ids[:100] if change == "cut" else np.full_like(ids, 50256)).tofile("a/train.bin")

    monkeypatch.setattr(dedup.Duplicates, "find", changing)
    with pytest.raises(PrepError, match=words):
        mix("a", dedup=True)


def test_dedup_hashes_little_more_than_a_small_budget_needs(corpora, monkeypatch):
    hash_rows, hashed = dedup.hash_rows, []
    monkeypatch.setattr(dedup, "hash_rows", lambda batch: hashed.append(len(batch.ids)) or hash_rows(batch))
    mix(next(iter(corpora)), dedup=True, tokens=200)
    assert 200 <= sum(hashed) < 800


def test_hashes_that_share_one_half_are_told_apart(corpora, monkeypatch):
    mix(list(corpora), "clean", dedup=True)
    digest = dedup.xxhash.xxh3_128_digest
    monkeypatch.setattr(
        dedup.xxhash, "xxh3_128_digest", lambda data: bytes([len(data) % 3] * 8) + digest(data)[8:]
    )
    mix(list(corpora), dedup=True)
    assert contents("out") == contents("clean")


@pytest.mark.parametrize("spread", [1, 50, 1 << 20, 1 << 63])
def test_the_external_sort_is_stable(spread, tmp_path):
    rng = np.random.default_rng(spread)
    # Two clusters, so that keys differ in their highest bit or only in low ones.
    keys = rng.integers(spread, size=2000, dtype=np.uint64) + (
        rng.integers(2, size=2000, dtype=np.uint64) << 63
    )
    expected = np.argsort(keys, kind="stable")
    assert (sorting.stable_order(keys) == expected).all()
    rows = np.column_stack([keys, np.arange(2000, dtype=np.uint64)])
    file = sorting.TemporaryFile(tmp_path)
    runs = sorting.spill(file, map(sorting.Records, np.split(rows, 8)), sorting.ALL_KEYS, 1)
    found = [each.rows for each in sorting.in_key_order(runs, sorting.ALL_KEYS, tmp_path, 1, 8000)]
    file.close()
    assert (np.concatenate(found)[:, 1] == expected).all()
    assert spread == 1 or max(map(len, found)) <= 8000 // sorting.ROW_BYTES


def test_a_bos_that_is_also_the_eot_is_no_boundary_for_a_piece(monkeypatch):
    rows = [f"d {number}" + " x" * (number % 5 * 90) for number in range(40)]
    tokenize(write_jsonl("in.jsonl", rows), "a", tokenizer={"bos": "<|endoftext|>"}, val_tokens=0)
    ids = np.fromfile("a/train.bin", "<u2")
    held = {"val": [], "train": np.split(ids, np.flatnonzero(ids == 50256)[1:-1:2] + 1)}
    for number, keys in enumerate(PATHS + PATHS):
        if number == len(PATHS):
            monkeypatch.setattr(mixing, "Layout", object)
        mix("a", f"out{number}", **keys)
        expected = np.concatenate([document for *_, document in plain_mix([held], keys)[1]])
        assert contents(f"out{number}")["train.bin"] == expected.tobytes()


@pytest.mark.peer
@pytest.mark.parametrize("keys", PATHS[:3], ids=str)
def test_the_first_release_gives_the_same_bytes_where_no_val_is_shared(corpora, keys, first_release):
    inputs = [shutil.copytree(each, each.name) for each in corpora]
    for path in Path().glob("*/tokens.prep.json"):  # which that release would refuse
        path.write_text(path.read_text().replace('"schema": 2', '"schema": 1'))
    keys = keys | {"seed": 7, "format": "datatrove", "shard_tokens": 800, "inputs": ",".join(inputs)}
    first_release("task=mix", "out=old", *(f"{name}={value}" for name, value in keys.items()))
    mix(**keys)
    assert contents("out") == contents("old")
