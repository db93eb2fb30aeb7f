"""The manual is true: its examples run, its links resolve and its key reference is current."""

import contextlib
import hashlib
import io
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from safetensors.numpy import save_file

import prep.api
from prep.cli.help import key_reference
from prep.cli.jobs import jobs_of
from prep.cli.main import _parse, main
from prep.cli.overrides import rewrite
from prep.cli.presets import Presets
from prep.tasks import NAMES
from tests.cleaning.fasttext_made import write_fasttext
from tests.conftest import ROOT
from tests.corpora import gpt2, texts, write_jsonl, write_parquet
from tests.crawls_made import crawl
from tests.gguf_made import write_gguf
from tests.hub_server import HubServer
from tests.stores.conftest import s3  # noqa: F401
from tests.tokenizers_made import byte_level

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED = dict(
    re.findall(r"(?ms)^## (\w+)\n(.*?)(?=^## |\Z)", (ROOT / "tests/released/manual.md").read_text())
)
EXAMPLES = {page.stem: page.read_text() for page in PAGES} | {f"released-{k}": v for k, v in RELEASED.items()}
BUCKET = "my-bucket"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

ONLY_COMPOSED = ["experiment=fineweb_recipe", "hydra/launcher=submitit_slurm", "layout=ray"]
"""A command with one of these words is not run."""
HUB_DATASETS = {"allenai/c4": "en", "HuggingFaceFW/fineweb-edu": "sample-10BT"}
"""What the stand-in hub serves."""
RANK_VARIABLES = {
    "layout=torchrun": ("RANK", "WORLD_SIZE"),
    "layout=slurm": ("SLURM_PROCID", "SLURM_NTASKS"),
    "layout=slurm_array": ("SLURM_ARRAY_TASK_ID", "SLURM_ARRAY_TASK_COUNT"),
}

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(text):
    """Each code block as (language, text), and then the commands that stand in the prose."""
    inline = re.findall(r"`((?:python -m )?prep \S+=[^`]*)`", _BLOCK.sub("", text))
    return _BLOCK.findall(text) + [("sh", command) for command in inline]


def commands(script):
    """The arguments of each call of prep, whatever starts it."""
    for line in script.replace("\\\n", " ").splitlines():
        if "prep" in (words := shlex.split(line, comments=True)):
            yield words[words.index("prep") + 1 :]


def path_of(block):
    """The file that a block's opening comments name."""
    found = re.match(r"(?:# @.*\n)?# (\S+\.(?:yaml|py))\n", block)
    return found and Path(found[1])


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", _BLOCK.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", _BLOCK.sub("", page.read_text()))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def test_the_key_reference_is_current():
    assert (ROOT / "docs/keys.md").read_text() == key_reference() + "\n", "Run make docs."


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_resolve(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name}#{anchor}"


def test_the_readme_links_every_page_and_names_every_task():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}
    assert [name for name in NAMES if f"`{name}`" not in PAGES[0].read_text()] == []


def test_the_design_names_every_package():
    packages = [path.parent.name for path in ROOT.glob("prep/*/__init__.py")]
    page = (ROOT / "docs/design.md").read_text()
    assert [name for name in packages if f"{name}/" not in page] == []


def write_chats(path):
    turns = [("user", "Count to {}."), ("assistant", "I count to {}.")]
    write_jsonl(
        path, [{"messages": [{"role": r, "content": c.format(n)} for r, c in turns]} for n in range(3)]
    )


def write_corpus(path, copies):
    """About 1.5M tokens per copy. No two rows are equal, but the copies are near duplicates."""
    rows = [f"{path} {n} {text}" for n, text in enumerate(texts(4500, words=600) * copies)]
    numbers = range(len(rows))
    write_parquet(path, rows, title=[f"Page {n}" for n in numbers], int_score=[n % 6 for n in numbers])


def write_raw(folder):
    folder.mkdir(parents=True)
    for name in "abc":
        write_jsonl(folder / f"{name}.jsonl", [f"Line {n} of {name}." for n in range(50)])


def write_checkpoints(root):
    def weights(seed, *names):
        rng = np.random.default_rng(seed)
        return {f"{name}.weight": rng.normal(size=(256, 256)).astype(np.float32) for name in names}

    trunk = weights(0, *(f"model.layers.{n}.self_attn.{p}_proj" for n in range(2) for p in "qkv"))
    for seed, name in enumerate(["model", "base", "tuned"]):
        save_file(trunk | weights(seed, "lm_head"), root / f"{name}.safetensors")
    factors = {"lora_A": np.ones((2, 256), np.float32), "lora_B": np.ones((256, 2), np.float32)}
    adapter = {f"model.layers.0.self_attn.q_proj.{name}.weight": each for name, each in factors.items()}
    save_file(adapter, root / "style.safetensors")
    (root / "my/adapter").mkdir()
    save_file(adapter, root / "my/adapter/adapter_model.safetensors")
    (root / "my/adapter/adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')
    save_file(weights(0, "visual.patch"), root / "tower.safetensors")
    for seed, name in enumerate(["BailingMM2-Ming-Image", "BailingMM2-Ming-Image-Layer"]):
        (folder := root / "ckpts" / name).mkdir(parents=True)
        tensors = trunk | weights(0, "vision.patch", "linear_proj") | weights(seed, "connector")
        save_file(tensors, folder / f"{name}_bf16.safetensors")
    write_gguf(root / "model.gguf", weights(0, "blk.0.ffn_gate", "blk.0.attn_q"))


def write_model(folder):
    """A tiny Llama with the real tokenizer. A folder of a hub id's name stands in for the hub's model."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 8}
    (model := LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))).save_pretrained(folder)
    return model


def write_training_checkpoint(path, model):
    import torch

    weights = {f"_orig_mod.{name}": value for name, value in model.state_dict().items()}
    torch.save({"model": weights, "ema": weights, "step": 1}, path)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    write_corpus(root / "my/corpus/0.parquet", 8)
    write_corpus(root / "my/code/0.parquet", 1)
    write_chats(root / "my/chats.jsonl")
    write_jsonl(root / "my/notes.jsonl", texts(20))
    write_jsonl(root / "my/held_out.jsonl", texts(20, 1))
    write_jsonl(root / "my/quiz.jsonl", [{"question": "Which of the two rivers is the longer one, and why?"}])
    (root / "my/pages.warc.gz").write_bytes(crawl(texts(20)))
    write_raw(root / "my/raw")
    write_fasttext(root / "my/lid.bin", {"</s>": [9, 0]}, ["en", "de"])
    write_fasttext(root / "my/quality.bin", {"</s>": [1, 0]}, ["hq", "cc"])
    byte_level(added=["</s>"]).save(str(root / "my/tokenizer.json"))
    write_checkpoints(root)
    write_training_checkpoint(root / "ckpt.pt", write_model(root / MODEL))
    return root


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@contextlib.contextmanager
def stand_in_hub():
    """The environment of a process that finds only the stand-in, and GPT-2's cached files."""
    gpt2()
    (cache := Path(".hub/home/hub").absolute()).mkdir(parents=True)
    (cache / "models--openai-community--gpt2").symlink_to(
        Path(HF_HUB_CACHE, "models--openai-community--gpt2")
    )
    with HubServer(Path(".hub/served").absolute()) as hub:
        for repo, config in HUB_DATASETS.items():
            write_corpus((folder := hub.commit(repo)) / config / "0.parquet", 1)
            card = {"configs": [{"config_name": config, "data_files": f"{config}/*"}]}
            (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
        where = {"HF_ENDPOINT": hub.url, "HF_HOME": str(cache.parent), "HF_HUB_CACHE": str(cache)}
        yield where | {"HF_TOKEN": "", "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    shutil.rmtree(".hub")


def requests_of(words):
    """Composes a command, which checks its keys."""
    flags = _parse(words)
    presets, sweep = Presets(flags.config_dir, flags.config_path, flags.config_name), flags.multirun
    overrides = rewrite(flags.overrides, presets, sweep)
    return [step.request for job in jobs_of(overrides, presets, sweep) for step in job.steps]


def hub_datasets_of(words):
    """Fails on an example that would reach anything but hub models and the stand-ins."""
    found = set()
    for request in requests_of(words):
        keys = request.resolved()
        keys.pop("backend", None)
        text = json.dumps(keys).replace(f"s3://{BUCKET}", "")
        assert "://" not in text, "A URL needs a stand-in, or a line in ONLY_COMPOSED."
        assert "k_base" not in str(keys.get("tokenizer"))
        paths = keys.get("dataset", {}).get("path") or ()
        found |= {path for path in paths if not (os.path.isabs(path) or os.path.exists(path))}
    assert found <= set(HUB_DATASETS)
    return found


def run(words, cli, monkeypatch):
    untracked = words if "task=sync" in words else [*words, "tracking=none"]
    variables = next((RANK_VARIABLES[word] for word in words if word in RANK_VARIABLES), None)
    if not words or "--help" in words:
        assert main(words) == 0
    elif set(words) & set(ONLY_COMPOSED):
        assert requests_of(words)
        assert main([*words, "--cfg", "hydra"]) == 0
    elif variables:
        for rank in "01":
            with monkeypatch.context() as patch:
                patch.setenv(variables[0], rank)
                patch.setenv(variables[1], "2")
                assert not hub_datasets_of(words)
                assert main(untracked) == 0, words
    elif hub_datasets_of(words):
        with stand_in_hub() as env:
            cli(*words, env=env)  # the clients read HF_ENDPOINT at import
    elif "backend=vllm" in words:
        from tests.vllm_server import VllmServer

        with VllmServer(MODEL, [2, 4, 5, 8], Path("staging").absolute()) as server:
            with contextlib.redirect_stdout(said := io.StringIO()):
                assert main([*untracked, "dry_run=true"]) == 0
            server.start_as(said.getvalue().partition("\nserver ")[2].splitlines()[0])
            assert main([*untracked, f"backend.url={server.url}"]) == 0, words
    else:
        assert main(untracked) == 0, words


@pytest.mark.peer
@pytest.mark.parametrize("page", [name for name, text in EXAMPLES.items() if blocks(text)])
def test_the_examples_run(page, inputs, store, cli, monkeypatch, request):
    if any("s3://" in block for _, block in blocks(EXAMPLES[page])):
        request.getfixturevalue("s3").create_bucket(Bucket=BUCKET)
    shutil.copytree(inputs, ".", copy_function=os.link, dirs_exist_ok=True)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setattr(sys, "path", sys.path[:])  # a plugin in the current folder adds to it
    monkeypatch.delitem(sys.modules, "lab", raising=False)  # another page's
    tracked = prep.run
    monkeypatch.setattr(prep, "run", lambda *task, **keys: tracked(*task, **keys, tracking="none"))
    for language, block in blocks(EXAMPLES[page]):
        if path := path_of(block):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block)
        elif language == "python":
            exec(block, {})
        elif language == "sh":
            for words in commands(block):
                run(words, cli, monkeypatch)


@pytest.mark.parametrize("ranks", ["none", "in turn", "at once"])
def test_the_plugin_with_two_phases_writes_each_line_to_the_shard_of_its_hash(ranks, cli):
    [source] = [
        block for _, block in blocks(EXAMPLES["extending"]) if path_of(block) == Path("lab/shuffle.py")
    ]
    Path("shuffling.py").write_text(source)
    write_raw(Path("raw"))
    job = ["task=shuffling:TASK", "input=raw", "out=out"]
    shares = [[*job, "layout.world_size=2", f"layout.rank={rank}"] for rank in range(2)]
    if ranks == "at once":
        for process in [cli.start(*share) for share in shares]:
            _, errors = process.communicate()
            assert process.returncode == 0, errors
    else:
        cli.run_all(map(" ".join, shares if ranks == "in turn" else [job]))

    lines = [line for path in Path("raw").iterdir() for line in path.read_bytes().splitlines()]
    for n in range(4):
        shard = Path(f"out/{n}.jsonl").read_bytes().splitlines()
        assert sorted(shard) == sorted(line for line in lines if hashlib.sha256(line).digest()[-1] % 4 == n)
    assert prep.api.Manifest.read(Path("out/shuffle.prep.json")).stats == {"lines": 150}

    verify = ["task=verify", "input=out", "plugins=shuffling:TASK"]
    cli(*verify)
    Path("out/3.jsonl").write_bytes(b"".join(line + b"\n" for line in reversed(shard)))
    assert "not in the order of their hashes" in cli.run(*verify).stdout
