"""A tiny job of each task that writes. `{}` in a key stands for the folder of its inputs."""

import json
import random
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from prep.cli.jobs import jobs_of
from prep.cli.overrides import rewrite
from prep.cli.presets import Presets
from prep.cli.run import run_job
from tests.cleaning.fasttext_made import write_fasttext
from tests.crawls_made import crawl
from tests.gguf_made import write_gguf
from tests.safetensors_made import write

EOS = "<|endoftext|>"
WORDS = "the a rank shard token file reads writes keeps loses whole half old new and then".split()  # noqa: SIM905
SIZES = {"texts": 45, "chats": 24, "rows": 2, "samples": 3, "shard_tokens": 1000}
LARGE = {"texts": 200_000, "chats": 3000, "rows": 50_000, "samples": 200, "shard_tokens": 3_000_000}
"""Tens to hundreds of MB, so that a job has many blocks in flight when a signal comes."""


@dataclass(frozen=True)
class Job:
    keys: str
    victim: str
    """The input that changes or vanishes."""
    needs: list = field(default_factory=list)
    additive: bool = False


def request(line):
    presets = Presets(None)
    untracked = [] if "tracking" in line else ["tracking=none"]
    return jobs_of(rewrite([*line.split(), *untracked], presets), presets, False)[0].request


def line_of(task, inputs, out):
    keys = FAULT_JOBS[task].keys.replace("{}", "{0}").format(inputs, **SIZES)
    return f"task={task.partition(':')[0]} {keys} out={out} workers={2 if SIZES == LARGE else 1}"


def make_inputs(task, folder, seed):
    for make in FAULT_JOBS[task].needs:
        make(Path(folder), seed)


def _text(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(3, 12)))


def _lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def texts(folder, seed):
    rng = random.Random(seed)
    for name in "ab":
        _lines(folder / f"texts/{name}.jsonl", [{"text": _text(rng)} for _ in range(SIZES["texts"])])


def chats(folder, seed):
    rng = random.Random(seed)
    turns = (
        [{"role": role, "content": _text(rng)} for role in ("user", "assistant")]
        for _ in range(SIZES["chats"])
    )
    _lines(folder / "chats.jsonl", [{"messages": each} for each in turns])


def tokenizer(folder, seed):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    merges = [("t", "h"), ("th", "e"), ("Ġ", "a")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    made = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens([EOS])
    (folder / "tokenizer").mkdir(parents=True, exist_ok=True)
    made.save(str(folder / "tokenizer/tokenizer.json"))
    template = (
        "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    config = {"eos_token": EOS, "tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(config))


def tokens(folder, seed):
    for name in "ab":
        keys = f"dataset.path={folder}/texts/{name}.jsonl tokenizer.name={folder}/tokenizer val_every=5"
        run_job(request(f"task=tokenize {keys} out={folder}/tokens_{name}"))


def _floats(*shape, seed):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def checkpoints(folder, seed):
    def layer(number, seed):
        values = _floats(SIZES["rows"], 256, seed=[number, seed])
        return {f"model.layers.{number}.mlp.up_proj.weight": ("F32", [*values.shape], values.tobytes())}

    common = layer(0, seed) | layer(1, seed)
    write(folder / "base.safetensors", common | layer(2, seed), {"format": "pt"})
    write(folder / "tuned.safetensors", common | layer(2, seed + 100), {"format": "pt"})


def small_llama(folder, seed):
    shape = [SIZES["rows"], 256]
    names = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up", "down"))
    tensors = {
        name: ("F32", shape, _floats(*shape, seed=[n, seed]).tobytes()) for n, name in enumerate(names)
    }
    write(folder / "model/model.safetensors", tensors, {"format": "pt"})
    (folder / "model/config.json").write_text('{"model_type": "llama"}')


def whole_llama(folder, seed):
    from tests.gguf_sources import plain_llama

    plain_llama(folder / "model", 256, 1, 260 + SIZES["rows"], seed, inner=32)


def stacked_experts(folder, seed):
    shapes = {"gate_up_proj": [2, 32, 64], "down_proj": [2, 32, 32]}
    tensors = {
        f"model.layers.0.mlp.experts.{name}": ("F32", shape, _floats(*shape, seed=seed).tobytes())
        for name, shape in shapes.items()
    }
    write(folder / "model/model.safetensors", tensors, {"format": "pt"})
    (folder / "model/config.json").write_text('{"model_type": "qwen3_vl_moe_text"}')


def adapter(folder, seed):
    shapes = {"lora_A.weight": (2, 256), "lora_B.weight": (SIZES["rows"], 2)}
    shapes["lora_magnitude_vector"] = (SIZES["rows"],)
    tensors = {
        f"base_model.model.model.layers.{number}.mlp.up_proj.{name}": (
            "F32",
            [*shape],
            _floats(*shape, seed=[number, seed]).tobytes(),
        )
        for number in (0, 2)
        for name, shape in shapes.items()
    }
    write(folder / "adapter/adapter_model.safetensors", tensors)
    (folder / "adapter/adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "use_dora": true}')


def rules(folder, seed):
    (folder / "rules.yaml").write_text("model.layers.#.mlp.up_proj: {to: h.#.c_fc, transpose: true}")


def shards(folder, seed):
    run_job(request(f"task=shard input={folder}/base.safetensors shard_size=3kB out={folder}/shards"))


def gguf(folder, seed):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {
        f"blk.{n}.weight": _floats(2 * SIZES["rows"], 32, seed=[n, seed]).astype("f2") for n in range(4)
    }
    write_gguf(folder / "model.gguf", tensors)


def model(folder, seed):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"vocab_size": 260, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes)).save_pretrained(folder / "model")


def samples(folder, seed):
    keys = f"dataset.path={folder}/chats.jsonl model={folder}/tokenizer max_samples={SIZES['samples']}"
    run_job(request(f"task=samples {keys} out={folder}/samples"))


def texts_with_copies(folder, seed):
    texts(folder, seed)
    rows = [json.loads(line) for line in (folder / "texts/a.jsonl").read_text().splitlines()]
    _lines(
        folder / "texts/c.jsonl",
        [{"text": row["text"] + " end" * (at % 2)} for at, row in enumerate(rows[::3])],
    )
    _lines(
        folder / "benchmark.jsonl", [{"text": row["text"]} for row in rows[:9]] + [{"text": " ".join(WORDS)}]
    )


def cleaned_before(folder, seed):
    texts_with_copies(folder, seed)
    run_job(request(f"task=clean dataset.path={folder}/texts/c.jsonl dedup=near out={folder}/before"))
    _lines(folder / "seen.jsonl", map(json.loads, (folder / "texts/b.jsonl").read_text().splitlines()[:3]))


def pages(folder, seed):
    rng = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "crawl.warc.gz").write_bytes(crawl(_text(rng) for _ in range(SIZES["chats"])))


def pages_to_score(folder, seed):
    rng = random.Random(seed)
    rows = (
        {"text": f"{_text(rng)} {rng.choice(WORDS)}@corp.com", "url": f"https://{rng.choice(WORDS)}.test"}
        for _ in range(2 * SIZES["texts"])
    )
    _lines(folder / "pages.jsonl", rows)
    (folder / "domains").write_text("rank.test\nshard.test\n")
    write_fasttext(folder / "model.bin", {word: [len(word) + seed % 2, 3.5] for word in WORDS}, ["en", "de"])


JOBS = {
    "stats": Job(
        "sources.web={}/crawl.warc.gz sources.own={}/texts tokenizer.name={}/tokenizer by=date",
        "texts/b.jsonl",
        [pages, texts, tokenizer],
    ),
    "train_tokenizer": Job("dataset.path={}/texts vocab_size=290 sample_bytes=2k", "texts/b.jsonl", [texts]),
    "clean": Job(
        "dataset.path={}/texts dedup=near threshold=0.85 against={}/benchmark.jsonl",
        "texts/b.jsonl",
        [texts_with_copies],
    ),
    "tokenize": Job(
        "dataset.path={}/texts tokenizer.name={}/tokenizer val_every=5", "texts/b.jsonl", [texts, tokenizer]
    ),
    "mix": Job(
        "inputs=[{}/tokens_a,{}/tokens_b] shuffle=true format=llmc shard_tokens={shard_tokens}",
        "tokens_b/train.bin",
        [texts, tokenizer, tokens],
    ),
    "shard": Job("input={}/base.safetensors shard_size=3kB", "base.safetensors", [checkpoints]),
    "merge": Job(
        "input={}/shards name=whole", "shards/base-00003-of-00003.safetensors", [checkpoints, shards]
    ),
    "convert": Job("input={}/base.safetensors include=*up_proj*", "base.safetensors", [checkpoints]),
    "convert:served": Job(
        "input={}/model variants=nvfp4a16 save_as=model", "model/model.safetensors", [small_llama]
    ),
    "split": Job(
        "input=[{}/base.safetensors,{}/tuned.safetensors] recipe=auto", "tuned.safetensors", [checkpoints]
    ),
    "average": Job(
        "input=[{}/base.safetensors,{}/tuned.safetensors] weights=[1,2]", "tuned.safetensors", [checkpoints]
    ),
    "gguf_extract": Job("input={}/model.gguf patterns=blk.*", "model.gguf", [gguf], additive=True),
    "samples": Job("dataset.path={}/chats.jsonl model={}/tokenizer", "chats.jsonl", [chats, tokenizer]),
    "sft": Job(
        "dataset.path={}/chats.jsonl model={}/tokenizer pack=true max_length=256 val_samples=2",
        "chats.jsonl",
        [chats, tokenizer],
    ),
    # A batch of one row, since activations are the same to the bit only in the same batch.
    "hidden_states": Job(
        "input={}/samples model={}/model layers=[1] device=cpu dtype=float32 backend.batch_tokens=1",
        "samples/data-00000-of-00001.arrow",
        [chats, tokenizer, samples, model],
        additive=True,
    ),
}
FAULT_JOBS = JOBS | {
    # Ranks do other work for each of these than for a shuffle.
    f"mix:{name}": replace(JOBS["mix"], keys=f"{JOBS['mix'].keys} {keys}")
    for name, keys in [("dedup", "dedup=true"), ("sample", "sample=random")]
}
FAULT_JOBS["clean:sources"] = Job(
    "sources.web={}/crawl.warc.gz sources.own={}/texts dedup=exact",
    "crawl.warc.gz",
    [pages, texts_with_copies],
)
FAULT_JOBS["clean:earlier"] = Job(
    "dataset.path={}/texts dataset.exclude=c.jsonl dedup=near dedup_against={}/before,{}/seen.jsonl",
    "seen.jsonl",
    [cleaned_before],
)
FAULT_JOBS["clean:scores"] = Job(
    "dataset.path={}/pages.jsonl block_urls={}/domains language=en language_model={}/model.bin redact=email "
    "annotate.kind={}/model.bin keep=kind_score>0.6 dedup=exact",
    "model.bin",
    [pages_to_score],
)
FAULT_JOBS["sft:sources"] = Job(
    "sources.a={}/chats.jsonl sources.a.weight=1 sources.b={}/texts/a.jsonl sources.b.weight=2 model={}/tokenizer",
    "chats.jsonl",
    [chats, texts, tokenizer],
)
FAULT_JOBS["tokenize:val"] = Job(
    "dataset.path={}/texts val_dataset.path={}/benchmark.jsonl tokenizer.name={}/tokenizer",
    "benchmark.jsonl",
    [texts_with_copies, tokenizer],
)
FAULT_JOBS["tokenize:shards"] = replace(
    JOBS["tokenize"], keys=f"{JOBS['tokenize'].keys} format=datatrove shard_tokens={{shard_tokens}}"
)
FAULT_JOBS["convert:shards"] = Job(
    f"{JOBS['convert'].keys} shard_size=3kB max_error=0.5", "base.safetensors", [checkpoints]
)
FAULT_JOBS["average:ties"] = Job(
    "input={}/tuned.safetensors base_model={}/base.safetensors method=ties density=0.4",
    "base.safetensors",
    [checkpoints],
)
FAULT_JOBS["convert:rename"] = Job(
    "input={}/base.safetensors rename={}/rules.yaml variants=bf16", "base.safetensors", [checkpoints, rules]
)
FAULT_JOBS["convert:gguf"] = Job(
    "input={}/model tokenizer={}/tokenizer variants=[gguf_q4_k_m,gguf_q8_0] shard_size=250kB",
    "model/model.safetensors",
    [whole_llama, tokenizer],
)
FAULT_JOBS["evaluate"] = Job(
    "input={}/other/model reference={}/model tokenizer={}/tokenizer "
    "dataset.path={}/texts max_samples={samples} device=cpu",
    "other/model/model.safetensors",
    [texts, tokenizer, model, lambda folder, seed: model(folder / "other", seed + 100)],
)
FAULT_JOBS["convert:experts"] = Job(
    "input={}/model variants=bf16,w4a16 shard_size=3kB check_fit=false",
    "model/model.safetensors",
    [stacked_experts],
)
FAULT_JOBS["convert:calibrated"] = Job(
    "input={}/model tokenizer={}/tokenizer variants=w4a16 group_size=8 "
    "calibration={}/texts/a.jsonl calibration_samples=8",
    "texts/a.jsonl",
    [texts, tokenizer, model],
)
FAULT_JOBS["convert:lora"] = Job(
    f"{JOBS['convert'].keys} lora={{}}/adapter", "adapter/adapter_model.safetensors", [checkpoints, adapter]
)


def shrink_units():
    """So that a job of a few kB has checkpoints and parts, as a large one does."""
    from prep.chat import rendering, splits
    from prep.cleaning import scan
    from prep.engine import feed, stream
    from prep.text import corpus, scanning
    from prep.text.readers import framing
    from prep.tokens.mixing import reading

    stream.CHECKPOINT_SECONDS = feed.PART_SECONDS = corpus.SMALL_FILE = 0
    rendering.PART_SECONDS = scanning.PART_SECONDS = 0
    framing.BATCH_BYTES = 1000
    reading.UNIT_TOKENS = 600
    scan.UNIT_BYTES, scan.PART_ROWS = 1500, 1
    splits.SHARD_TOKENS, splits.SHARD_ROWS = 0, 4
