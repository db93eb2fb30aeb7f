import itertools
import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tiktoken

import prep
from prep import PrepError
from prep.engine import stream
from prep.text.readers import framing
from tests import tokenizers_made as made
from tests.conftest import ROOT
from tests.corpora import EOT, contents, cut_documents, gpt2, texts, tokenize, write_jsonl
from tests.token_readers import FORMATS, documents, llmc_shard

ROWS = texts(2000)
CUT = {"val_tokens": 3000, "val_every": 10}
WIDE = "FacebookAI/xlm-roberta-base"
NARROW = ["nanogpt", "llmc"]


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
    monkeypatch.setattr(framing, "BATCH_BYTES", 9000)
    monkeypatch.setattr(stream, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(PrepError, match="allow_short"):
        tokenize("in.jsonl", "resumed", tokens="1B", **keys)
    tokenize("in.jsonl", "resumed", tokens=40_000, **keys)
    assert contents("resumed") == contents("out")


@pytest.mark.parametrize("format", FORMATS)
def test_ids_above_16_bits_never_wrap(format, capsys):
    from tokenizers import Tokenizer

    reference = Tokenizer.from_pretrained(WIDE)
    tokenize(write_jsonl("few.jsonl", ROWS[:50]), format=format, tokenizer=WIDE, allow_32bit=format in NARROW)
    right = cut_documents(ROWS[:50], encode=lambda text: reference.encode(text).ids[:-1], eot=2)
    assert documents("out", "train", format, 2, "<u4") == right["train"]
    assert max(map(max, right["train"])) > 70_000
    assert ("vocab_size" in capsys.readouterr().err) == (format == "nanogpt")


@pytest.mark.parametrize("format", NARROW)
def test_32_bit_ids_need_a_key_where_the_usual_reader_takes_16(format):
    wide = {"dataset": str(write_jsonl("few.jsonl", ROWS[:20])), "tokenizer": WIDE, "tracking": "none"}
    prep.run("tokenize", format="npy", out="a", **wide)
    for task, keys in ("tokenize", wide), ("mix", {"inputs": "a", "tracking": "none"}):
        with pytest.raises(PrepError, match="allow_32bit=true"):
            prep.run(task, format=format, out=task, **keys)
        assert not Path(task).exists()
        prep.run(task, format=format, out=task, allow_32bit=True, **keys)
    assert contents("mix") == contents("tokenize")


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


def test_a_single_document_loses_no_token_where_the_eot_comes_first():
    Path("input.txt").write_text(text := " ".join(ROWS[:50]))
    tokenize("input.txt", format="npy")
    train, val = np.load("out/data_train_000001.npy").tolist(), np.load("out/data_val_000000.npy").tolist()
    assert (train[0], val[0], train[1:] + val[1:]) == (EOT, EOT, gpt2().encode_ordinary(text))


def test_a_replacement_removes_old_shards_and_an_unknown_shard_is_a_conflict():
    tokenize("in.jsonl", format="llmc", shard_tokens=5000)
    tokenize("in.jsonl", format="llmc", force=True)
    assert sorted(contents("out")) == ["data_train_000001.bin", "data_val_000000.bin"]
    Path("other").mkdir()
    Path("other/data_train_000077.bin").touch()
    with pytest.raises(PrepError, match="000077"):
        tokenize("in.jsonl", "other", format="llmc")


@pytest.mark.parametrize(
    "keys, words",
    [
        ({"format": "megatron", "shard_tokens": 500}, "shard_tokens has no effect"),
        ({"format": "olmo", "name": "web"}, "name=web has no effect"),
        ({"format": "datatrove", "tokenizer": {"eos": 198}}, "own EOS (id 50256)"),
    ],
)
def test_trainer_warnings_are_repeated_on_reuse(keys, words, capsys):
    write_jsonl("few.jsonl", ROWS[:20])
    for _ in range(2):
        tokenize("few.jsonl", **keys)
        assert words in capsys.readouterr().err


def nanotron_tokenizer(folder):
    """Load a dataset's tokenizer by the calls of nanotron's NanosetDatasetsArgs, which no release of it has."""
    from transformers import AutoTokenizer

    [first, *_] = Path(folder).glob("*.metadata")
    name, width = first.read_text().partition("\n")[0].split("|")
    return AutoTokenizer.from_pretrained(name), int(width)


def test_transformers_loads_the_tokenizer_that_datatrove_files_name_for_gpt2(capsys):
    tokenize("in.jsonl", format="datatrove")
    tokenizer, width = nanotron_tokenizer("out/train")
    assert (len(tokenizer.get_vocab()), tokenizer.eos_token_id, width) == (50257, EOT, 2)
    assert "nanotron" not in capsys.readouterr().err


@pytest.mark.parametrize("like", ["cl100k_base", "o200k_base", "p50k_base"])
def test_the_printed_command_makes_a_tiktoken_encoding_loadable_for_nanotron(like, cli, tmp_path):
    # A small vocabulary with the real pattern, and a gap before the special tokens as in the real ones.
    eot = len(made.ranks()) + 5
    specials = {made.EOS: eot, "<|endofprompt|>": eot + 19}
    spec = {
        "pat_str": made.openai(like)["pat_str"],
        "mergeable_ranks": made.ranks(),
        "special_tokens": specials,
    }
    Path("plugins/tiktoken_ext").mkdir(parents=True)
    Path("plugins/tiktoken_ext/mine.py").write_text(
        f"ENCODING_CONSTRUCTORS = {{'my_base': lambda: {spec | {'name': 'my_base'}!r}}}"
    )
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "plugins"), str(ROOT)])}
    said = cli(
        "task=tokenize",
        "dataset.path=in.jsonl",
        "tokenizer.name=my_base",
        "format=datatrove",
        "out=out",
        env=env,
    ).stderr
    [command] = [line for line in said.splitlines() if "prep.tokens.encoding.export" in line]
    assert "nanotron" in said
    subprocess.run(shlex.split(command), env=os.environ | env, check=True)
    tokenizer, width = nanotron_tokenizer("out/train")
    assert (len(tokenizer), len(tokenizer.get_vocab()), tokenizer.eos_token_id) == (eot + 20, eot + 20, eot)
    reference = tiktoken.Encoding("", **spec)
    for text in [*ROWS[:50], *(each for each in made.noise(500) if made.EOS not in each)]:
        assert tokenizer.encode(text) == reference.encode_ordinary(text)
    assert (
        tokenizer.decode(documents("out", "train", "datatrove", eot, f"<u{width}")[0]) == ROWS[1] + made.EOS
    )


def test_a_bare_tokenizer_file_gets_a_nanotron_warning(capsys):
    made.byte_level().save("mine.json")
    tokenize("in.jsonl", format="datatrove", tokenizer={"name": "mine.json", "eos": made.EOS})
    assert "Save it in a folder as tokenizer.json" in capsys.readouterr().err


def windows(ids, shard_sizes, length):
    """Cut ids into the whole sequences that fit in each shard."""
    shards = itertools.pairwise(itertools.accumulate(shard_sizes, initial=0))
    return [ids[at : at + length] for start, end in shards for at in range(start, end - length + 1, length)]


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("split", ["train", "val"])
class TestRealReaders:
    @pytest.fixture(params=["gpt2", WIDE])
    def written(self, request, split):
        def make(format):
            keys = {"tokenizer": request.param, "shard_tokens": 20_000, "allow_32bit": True, **CUT}
            stats = tokenize("in.jsonl", "plain", **keys).stats
            tokenize("in.jsonl", format=format, **keys)
            return documents("plain", split, eot=stats["tokenizer"]["eot"], dtype=stats["dtype"]), stats

        return make

    def test_megatron_core(self, written, split):
        from megatron.core.datasets.indexed_dataset import IndexedDataset

        right, _ = written("megatron")
        dataset = IndexedDataset(f"out/{split}_text_document")
        assert [dataset[number].tolist() for number in range(len(dataset))] == right

    def test_datatrove(self, written, split):
        from datatrove.utils.dataset import DatatroveFolderDataset

        right, _ = written("datatrove")
        tokenizer, width = nanotron_tokenizer(f"out/{split}")
        sizes = [path.stat().st_size // width for path in sorted(Path("out", split).glob("*.ds"))]
        ids = windows([i for each in right for i in each], sizes, 1024)
        for eos in None, tokenizer.eos_token_id:  # positions from the index, and as nanotron asks for them
            dataset = DatatroveFolderDataset(
                os.path.abspath(f"out/{split}"),
                1023,
                token_size=width,
                return_positions=True,
                positions_from_eos_token_id=eos,
            )
            assert [dataset[number]["input_ids"].tolist() for number in range(len(dataset))] == ids
            assert (
                dataset[0]["positions"].tolist() == [at for each in right for at in range(len(each))][:1024]
            )

    def test_olmo_core(self, written, split):
        from olmo_core.data import NumpyFSLDataset
        from olmo_core.data.utils import iter_document_indices

        right, stats = written("olmo")
        paths, dtype, eot = (
            sorted(Path("out", split).absolute().glob("*.npy")),
            np.dtype(stats["dtype"]).type,
            stats["tokenizer"]["eot"],
        )
        size = stats["tokenizer"]["size"]
        dataset = NumpyFSLDataset(
            *paths, sequence_length=512, pad_token_id=0, eos_token_id=eot, vocab_size=size, dtype=dtype
        )
        sizes = [path.stat().st_size // dtype().itemsize for path in paths]
        ids = windows([i for each in right for i in each], sizes, 512)
        assert [dataset[number]["input_ids"].tolist() for number in range(len(dataset))] == ids
        spans = [span for path in paths for span in iter_document_indices(path, use_array_if_local=False)]
        assert [end - start for start, end in spans] == list(map(len, right))
