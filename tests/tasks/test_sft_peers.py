"""The trainers read what task=sft wrote, with the settings that its summary prints."""

import functools
from pathlib import Path

import pytest

from prep.chat import layouts, splits
from prep.chat.model import why_samples_meet
from prep.engine.manifest import Manifest
from prep.tasks.sft import TASK
from tests.sft_made import expected, random_chats, sft, write_inputs

pytestmark = pytest.mark.peer


@pytest.fixture
def samples(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(splits, "SHARD_TOKENS", 0)
    monkeypatch.setattr(splits, "SHARD_ROWS", 2)
    monkeypatch.setattr(layouts, "_BATCH_TOKENS", 500)
    return expected(write_inputs(random_chats(24)))


def printed(label):
    return TASK.figures(Manifest.read(Path("out/sft.prep.json")))[label]


def summed_loss(model, ids, labels):
    import torch

    logits = model(torch.tensor([ids])).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum").item()


@pytest.mark.parametrize("source", [{}, {"path": None, "sources": {"own": "chats.jsonl"}}])
@pytest.mark.parametrize("pack", [False, True])
def test_trl_trains_on_exactly_our_labels_and_keeps_samples_apart(samples, pack, source):
    import datasets
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    sft(pack=pack, max_length=1500, **source)  # longer than the rows that TRL keeps by default
    rows = datasets.load_dataset("parquet", data_files="out/train/*.parquet", split="train")
    assert printed("load with") == 'load_dataset("parquet", data_files="out/train/*.parquet", split="train")'
    assert "max_length=None, packing=False" in printed("train with")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=260, initializer_range=0.5, **sizes))
    seen, steps = [], []

    class Watched(SFTTrainer):
        def compute_loss(self, model, inputs, **options):
            batch = []
            for number, (ids, labels) in enumerate(zip(inputs["input_ids"], inputs["labels"], strict=True)):
                if pack:
                    positions = inputs["position_ids"][number].tolist()
                    starts = [at for at, position in enumerate(positions) if not position]
                    spans = list(zip(starts, [*starts[1:], len(ids)], strict=True))
                    assert positions == [n for start, end in spans for n in range(end - start)]
                else:
                    spans = [(0, int(inputs["attention_mask"][number].sum()))]
                batch += [(ids[start:end].tolist(), labels[start:end].tolist()) for start, end in spans]
            batch = [each for each in batch if max(each[1]) >= 0]  # the rest is padding
            with torch.no_grad():
                alone = sum(summed_loss(model, *each) for each in batch)
            loss = super().compute_loss(model, inputs, **options)
            steps.append((loss.item(), alone / sum(label >= 0 for _, labels in batch for label in labels)))
            seen.extend(batch)
            return loss

    before = model.lm_head.weight.detach().clone()
    options = {"num_train_epochs": 1, "per_device_train_batch_size": 2, "learning_rate": 0.01, "bf16": False}
    config = SFTConfig("tuned", max_length=None, packing=False, use_cpu=True, save_strategy="no", **options)
    Watched(
        model, config, train_dataset=rows, processing_class=AutoTokenizer.from_pretrained("tokenizer")
    ).train()
    assert sorted(seen) == sorted(samples)
    # Attention across a boundary would change the loss from that of each sample on its own.
    assert len(steps) > 1 and all(loss == pytest.approx(alone, rel=1e-5) for loss, alone in steps)
    assert not torch.equal(before, model.lm_head.weight)


TINY = {
    **dict.fromkeys(
        ("hidden_size", "n_embd", "d_model", "intermediate_size", "ffn_dim", "word_embed_proj_dim"), 64
    ),
    **dict.fromkeys(
        ("num_hidden_layers", "n_layer", "num_attention_heads", "n_head", "num_key_value_heads"), 4
    ),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"), 16),
    **dict.fromkeys(("v_head_dim", "moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "vocab_size": 128,
    "pad_token_id": 0,
    "initializer_range": 0.1,
    "use_mamba_kernels": False,
}
APART = """cohere2 deepseek_v3 falcon gemma2 gemma3_text glm4_moe gpt2 gpt_neox gpt_oss granite llama llama4_text
mistral mixtral olmo2 olmo3 opt phi3 qwen2 qwen3 qwen3_moe smollm3 starcoder2"""
TOGETHER = "bloom deepseek_v4 jamba mamba minimax mpt recurrent_gemma rwkv"


@pytest.mark.parametrize("kind", [*APART.split(), *TOGETHER.split()])
def test_pack_is_allowed_where_a_sample_does_not_depend_on_the_one_before_it_in_trls_batch(kind):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    full = AutoConfig.for_model(kind).to_dict()
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **{name: size for name, size in TINY.items() if name in full})
    model, logits = AutoModelForCausalLM.from_config(config).eval(), []
    for first in 10, 50:
        row = {"input_ids": [*range(first, first + 6), 3, 4, 5], "seq_lengths": [6, 3]}
        batch = DataCollatorForLanguageModeling(0)([row])
        with torch.no_grad():
            logits.append(model(**batch, use_cache=False).logits[0, 6:])
    assert torch.allclose(*logits, atol=1e-4) == (why_samples_meet(full) is None) == (kind in APART.split())


def test_trl_gives_the_tuned_model_the_template_that_was_saved_with_the_data(samples):
    import datasets
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    source = (
        "{% for m in messages %}[{{ m.content }}{{ eos_token }}{% endfor %}{{ '[' if add_generation_prompt }}"
    )
    Path("t.jinja").write_text(source)
    sft(chat_template="t.jinja", val_samples=2)
    names = {
        "load_dataset": datasets.load_dataset,
        "SFTConfig": functools.partial(SFTConfig, "tuned", bf16=False),
    }
    config = eval(printed("train with").partition(", and")[0], names)
    train, val = (eval(printed(label), names) for label in ("load with", "load val with"))
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=260, hidden_size=8, num_attention_heads=2, num_hidden_layers=1)
    )
    tokenizer = AutoTokenizer.from_pretrained("tokenizer")
    SFTTrainer(model, config, train_dataset=train, eval_dataset=val, processing_class=tokenizer).save_model()
    assert (AutoTokenizer.from_pretrained("tuned").chat_template, len(val)) == (source, 2)


def test_olmo_core_packs_whole_samples_with_their_masks(samples):
    from olmo_core import data
    from olmo_core.data.utils import get_labels

    sft(trainer="olmo", max_length=500)
    tokenizer = eval(printed("tokenizer"), vars(data).copy())
    config = eval(printed("train with"), vars(data) | {"tokenizer": tokenizer})
    config.work_dir = "work"
    dataset = config.build()
    dataset.prepare()
    found = []
    for row in (dataset[number] for number in range(len(dataset))):
        shifted = get_labels({name: row[name][None] for name in ("input_ids", "label_mask")})[0].tolist()
        ids, labels, start = row["input_ids"].tolist(), [-100, *shifted], 0
        for length in row["doc_lens"].tolist():
            found.append((ids[start : start + length], labels[start : start + length]))
            start += length
    assert sorted(each for each in found if max(each[1]) >= 0) == sorted(samples)


def test_the_axolotl_layout_loads_as_axolotl_and_llama_factory_load_it(samples):
    import datasets

    sft(trainer="axolotl", max_length=500, val_samples=3)
    train, val = (datasets.load_from_disk(f"out/{split}") for split in ("train", "val"))
    assert list(train.features) == ["input_ids", "labels", "attention_mask"] and len(val) == 3
    rows = [*train, *val]
    assert sorted((row["input_ids"], row["labels"]) for row in rows) == sorted(samples)
    assert all(row["attention_mask"] == [1] * len(row["input_ids"]) for row in rows)
