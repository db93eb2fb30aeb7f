import os
from pathlib import Path

import numpy as np
import pytest

from prep import PrepError
from prep.core import stream
from prep.text import framing
from tests.corpora import EOT, contents, cut_documents, gpt2, texts, tokenize, write_jsonl
from tests.token_readers import FORMATS, documents, llmc_shard

ROWS = texts(2000)
CUT = {"val_tokens": 3000, "val_every": 10}
WIDE = "FacebookAI/xlm-roberta-base"


@pytest.fixture(autouse=True)
def source(own_folder):
    write_jsonl("in.jsonl", ROWS)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_holds_the_same_documents_however_it_was_interrupted(format, monkeypatch):
    keys = {"format": format, "shard_tokens": 2500, **CUT}
    tokenize("in.jsonl", tokens=40_000, **keys)
    assert {split: documents("out", split, format) for split in ("train", "val")} == cut_documents(
        ROWS, 40_000, **CUT
    )
    monkeypatch.setattr(framing, "CHUNK", 9000)
    monkeypatch.setattr(stream, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(PrepError, match="allow_short"):
        tokenize("in.jsonl", "resumed", tokens="1B", **keys)
    tokenize("in.jsonl", "resumed", tokens=40_000, **keys)
    assert contents("resumed") == contents("out")


@pytest.mark.parametrize("format", FORMATS)
def test_ids_above_16_bits_never_wrap(format, capsys):
    from tokenizers import Tokenizer

    reference = Tokenizer.from_pretrained(WIDE)
    tokenize(write_jsonl("few.jsonl", ROWS[:50]), format=format, tokenizer=WIDE)
    right = cut_documents(
        ROWS[:50], encode=lambda text: reference.encode(text, add_special_tokens=False).ids, eot=2
    )
    assert documents("out", "train", format, 2, "<u4") == right["train"]
    assert max(map(max, right["train"])) > 70_000
    assert (
        ("np.uint32" in (said := capsys.readouterr().err)) == ("vocab_size" in said) == (format == "nanogpt")
    )


@pytest.mark.parametrize("extra, sizes", [(0, [1000, 1000]), (499, [1000, 1499]), (500, [1000, 1000, 500])])
def test_llmc_has_no_tiny_last_shard(extra, sizes):
    write_jsonl("even.jsonl", ["a"] * 999 + ["a" + " a" * extra])
    tokenize("even.jsonl", format="llmc", shard_tokens=1000, val_tokens=0, name="fineweb")
    names = [f"fineweb_train_{number:06}.bin" for number in range(1, len(sizes) + 1)]
    assert sorted(os.listdir("out")) == [*names, "tokens.prep.json"]
    assert [len(llmc_shard(f"out/{name}")) for name in names] == sizes


def test_whole_documents_stay_within_shard_tokens():
    tokenize("in.jsonl", format="olmo", shard_tokens=5000)
    sizes = [path.stat().st_size // 2 for path in sorted(Path("out/train").glob("*.npy"))]
    assert len(sizes) > 10 and all(4800 < size <= 5000 for size in sizes[:-1])


def test_a_lone_document_loses_no_token_where_the_eot_comes_first():
    Path("input.txt").write_text(text := " ".join(ROWS[:50]))
    tokenize("input.txt", format="npy")
    train, val = np.load("out/data_train_000001.npy").tolist(), np.load("out/data_val_000000.npy").tolist()
    assert (train[0], val[0], train[1:] + val[1:]) == (EOT, EOT, gpt2().encode_ordinary(text))


def test_a_replacement_leaves_no_old_shard_and_a_strangers_shard_is_in_the_way():
    tokenize("in.jsonl", format="llmc", shard_tokens=5000)
    tokenize("in.jsonl", format="llmc", force=True)
    assert sorted(contents("out")) == ["data_train_000001.bin", "data_val_000000.bin"]
    Path("other").mkdir()
    Path("other/data_train_000077.bin").touch()
    with pytest.raises(PrepError, match="000077"):
        tokenize("in.jsonl", "other", format="llmc")


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")
class TestRealReaders:
    @pytest.fixture(params=["gpt2", WIDE])
    def made(self, request):
        def make(format):
            keys = {"tokenizer": request.param, "shard_tokens": 20_000}
            stats = tokenize("in.jsonl", "plain", **keys).stats
            tokenize("in.jsonl", format=format, **keys)
            return documents("plain", "train", eot=stats["tokenizer"]["eot"], dtype=stats["dtype"]), stats

        return make

    def test_megatron_core(self, made):
        from megatron.core.datasets.indexed_dataset import IndexedDataset

        right, _ = made("megatron")
        dataset = IndexedDataset("out/train_text_document")
        assert [dataset[number].tolist() for number in range(len(dataset))] == right

    def test_datatrove(self, made):
        from datatrove.utils.dataset import DatatroveFolderDataset

        right, stats = made("datatrove")
        width = np.dtype(stats["dtype"]).itemsize
        dataset = DatatroveFolderDataset(
            os.path.abspath("out/train"), 1023, token_size=width, return_positions=True
        )
        assert dataset[0]["input_ids"].tolist() == [i for each in right for i in each][:1024]
        assert dataset[0]["positions"].tolist() == [at for each in right for at in range(len(each))][:1024]
        assert len(dataset) == sum(p.stat().st_size // width // 1024 for p in Path("out/train").glob("*.ds"))

    def test_olmo_core(self, made):
        from olmo_core.data import NumpyFSLDataset
        from olmo_core.data.utils import iter_document_indices

        right, stats = made("olmo")
        paths, dtype, eot = (
            sorted(Path("out/train").absolute().glob("*.npy")),
            np.dtype(stats["dtype"]).type,
            stats["tokenizer"]["eot"],
        )
        size = stats["tokenizer"]["size"]
        dataset = NumpyFSLDataset(
            *paths, sequence_length=512, pad_token_id=0, eos_token_id=eot, vocab_size=size, dtype=dtype
        )
        assert dataset[0]["input_ids"].tolist() == [i for each in right for i in each][:512]
        spans = [span for path in paths for span in iter_document_indices(path, use_array_if_local=False)]
        assert [end - start for start, end in spans] == list(map(len, right))
