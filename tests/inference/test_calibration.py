"""Calibration in `convert`. transformers runs the results, on other text than they were calibrated on."""

import gc
import json
import random
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from prep import PrepError
from prep.inference import block_calibration
from prep.inference.gptq import Moments, quantised
from prep.quant.calibrated import CalibratedWeights
from prep.quant.grids import ggml_grid
from prep.quant.report import figures, warnings
from tests import models_made
from tests.cluster.test_driver import nodes  # noqa: F401
from tests.faults import jobs
from tests.safetensors_made import contents, run

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 260, "initializer_range": 0.08}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 1, "moe_intermediate_size": 32}


def rows(count, seed):
    rng = random.Random(seed)
    return [" ".join(rng.choices(jobs.WORDS, k=40)) for _ in range(count)]


def write_inputs(name="LlamaForCausalLM", **settings):
    model = models_made.model(name, **SIZES | settings).bfloat16()
    jobs.tokenizer(Path(), 0)
    Path("tokenizer").rename("model")
    model.save_pretrained("model")
    Path("text.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows(40, 0)))
    return model.float()


def convert(variants="w4a16", out="out", **keys):
    keys = {"calibration": "text.jsonl", "calibration_length": 128, "workers": 1} | keys
    return run("convert", input="model", variants=variants, out=out, **keys)


def rounded(variants="w4a16"):
    return run("convert", input="model", variants=variants, out="rounded")


def dequantised(folder):
    run("convert", input=folder, variants="bf16", save_as="model", out=f"plain/{folder}")
    return transformers.AutoModelForCausalLM.from_pretrained(f"plain/{folder}/bf16", dtype=torch.float32)


def other_text():
    return torch.tensor(
        [ids[:128] for ids in transformers.AutoTokenizer.from_pretrained("model")(rows(8, 1)).input_ids]
    )


@torch.no_grad()
def kl(source, model):
    ours, theirs = (each(other_text()).logits.log_softmax(-1) for each in (source, model))
    return (ours.exp() * (ours - theirs)).sum(-1).mean().item()


def test_a_block_leaves_no_tensor_for_the_garbage_collector(monkeypatch):
    """It runs seldom, so such tensors would add up over the blocks."""
    left, run_block = [], block_calibration.Calibrator.run

    def watched(*arguments):
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            return run_block(*arguments)
        finally:
            gc.collect()
            gc.set_debug(0)
            left.append(sum(type(each) is torch.Tensor for each in gc.garbage))
            gc.garbage.clear()

    monkeypatch.setattr(block_calibration.Calibrator, "run", watched)
    write_inputs()
    convert()
    assert left == [0, 0]


def test_each_4_bit_variant_has_under_half_the_divergence_of_rounding():
    source, variants = write_inputs(), ["w4a16", "nvfp4a16", "mxfp4a16"]
    rounded(variants)
    for made in convert(variants):
        assert figures(made)["calibrated"] == "14 of 14 layers, on 5,120 tokens in 40 samples"
        assert kl(source, dequantised(f"out/{made.name}")) < 0.5 * kl(
            source, dequantised(f"rounded/{made.name}")
        )
    run("verify", input="out")


def test_cancelling_the_errors_of_earlier_layers_lowers_the_divergence(monkeypatch):
    monkeypatch.setattr(block_calibration, "cpu_has", lambda dtype: False)  # so float32 is tested too
    source = write_inputs(num_hidden_layers=3)
    convert()
    monkeypatch.setattr(block_calibration, "_FEWEST_TO_CORRECT", 10**9)
    convert(out="without")
    assert kl(source, dequantised("out/w4a16")) < 0.9 * kl(source, dequantised("without/w4a16"))


def test_gguf_variants_are_calibrated_in_llama_cpps_order_of_rows():
    write_inputs()
    convert(["gguf_q4_0", "gguf_f16"])
    rounded("gguf_q4_0")
    Path("other.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows(8, 1)))
    files = [f"{folder}/model_gguf_q4_0.gguf" for folder in ("out", "rounded")]
    [scored] = run(
        "evaluate", input=files, reference="model", dataset="other.jsonl", max_length=128, out="scores"
    )
    calibrated, plain = (each["kl"] for each in scored.stats["inputs"])
    assert calibrated < 0.7 * plain


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"])
def test_the_gguf_package_reads_the_values_that_calibration_chose(kind):
    torch.manual_seed(0)
    weight, mixing = torch.randn(8, 512), torch.randn(40, 512)
    weight[0, :256] = 0
    moments = Moments(512, torch.device("cpu"))
    for count, held_out in (2000, False), (100, True):
        moments.add(torch.randn(count, 40) @ mixing, held_out)
    choices = [quantised(weight, each, lambda *given: ggml_grid(kind, *given)) for each in (moments, None)]
    for choice in choices:
        values = gguf.quants.dequantize(choice.stored.codes, gguf.GGMLQuantizationType[kind])
        np.testing.assert_allclose(values, choice.values, rtol=0, atol=1e-6)
    errors = [((choice.values - weight) @ mixing.T).norm() for choice in choices]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("tokens", [1, 3, 10, 60, 400])
@pytest.mark.parametrize("rank", [8, 128])
def test_a_layer_with_few_tokens_is_no_worse_than_rounded(tokens, rank):
    torch.manual_seed(tokens)
    weight, mixing = torch.randn(256, 128), torch.randn(rank, 128) if rank < 128 else torch.eye(128)
    moments = Moments(128, torch.device("cpu"))
    for count, held_out in (tokens, False), (tokens // 8 + 1, True):
        moments.add(torch.randn(count, rank) @ mixing, held_out)
    choices = [quantised(weight, each, lambda *given: ggml_grid("Q4_0", *given)) for each in (moments, None)]
    ours, plain = (((choice.values - weight) @ mixing.T).norm() for choice in choices)
    assert ours <= plain


def test_experts_are_calibrated_and_one_that_no_token_reaches_is_rounded():
    source = write_inputs("Qwen3MoeForCausalLM", **EXPERTS)
    gate = source.model.layers[0].mlp.gate.weight.data
    gate[15], gate[0] = 0, -gate[1]  # so that one of these two always wins over the last
    source.bfloat16().save_pretrained("model")
    rounded()
    [made] = convert()
    ours, plain = (load_file(f"{folder}/w4a16/model.safetensors") for folder in ("out", "rounded"))
    same = {name for name in ours if "experts" in name and "packed" in name and ours[name].equal(plain[name])}
    assert {name for name in ours if "layers.0.mlp.experts.15." in name and "packed" in name} <= same
    assert len(same) == 104 - made.stats["calibration"]["calibrated"] < 50
    assert kl(source.float(), dequantised("out/w4a16")) < kl(source, dequantised("rounded/w4a16"))


@pytest.mark.parametrize(
    ("name", "settings", "layers"),
    [
        ("MixtralForCausalLM", {"num_local_experts": 2, "num_experts_per_tok": 2}, 20),  # it joins w1 and w3
        ("FalconForCausalLM", {}, 8),  # it multiplies without torch's `linear`
    ],
)
def test_every_layer_is_calibrated_however_the_model_multiplies(name, settings, layers):
    write_inputs(name, **settings)
    assert figures(convert()[0])["calibrated"].startswith(f"{layers} of {layers} layers")


def test_a_single_short_sample_is_no_worse_than_rounding():
    source = write_inputs()
    convert(calibration_samples=1)
    rounded()
    assert kl(source, dequantised("out/w4a16")) <= kl(source, dequantised("rounded/w4a16"))


def test_an_interrupted_job_resumes_at_its_block_and_ranks_give_the_same_bytes(monkeypatch):
    write_inputs(num_hidden_layers=4)
    keys = {"variants": ["bf16", "w4a16"], "calibration_samples": 4}
    convert(out="whole", **keys)
    begun, calibrate = [], block_calibration.Calibrator.run

    def failing_once(self, block, *more):
        begun.append(block)
        if begun == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return calibrate(self, block, *more)

    monkeypatch.setattr(block_calibration.Calibrator, "run", failing_once)
    with pytest.raises(KeyboardInterrupt):
        convert(**keys)
    created = [made.created for made in convert(**keys)]
    assert [made.created for made in convert(**keys)] == created and begun == [0, 1, 2, 3, 3]
    for rank in 1, 0:
        convert(out="ranks", layout={"rank": rank, "world_size": 2}, **keys)
    assert contents("out/w4a16") == contents("whole/w4a16") == contents("ranks/w4a16")


def test_other_text_is_another_request_only_for_the_variants_that_are_calibrated():
    write_inputs()
    made = convert(["bf16", "w4a16"], calibration_samples=2)
    assert (
        run("convert", input="model", variants="bf16", save_as="model", out="out")[0].created
        == made[0].created
    )
    Path("text.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows(4, 5)))
    with pytest.raises(PrepError, match=r"text\.jsonl changed"):
        convert(calibration_samples=2)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"calibration_samples": 41}, "40 rows for calibration_samples=41"),
        ({"calibration_length": 2}, "too little calibration text: 80 tokens"),
        ({"max_error": 0.2}, "max_error limits"),
        ({"variants": ["w8a8", "gguf_f16"]}, "calibration does not apply to"),
        ({"calibration": None}, "calibration_length is set, but no text"),
        ({"calibration": {"path": "text.jsonl", "split": "train"}}, r"calibration\.split is for hub"),
    ],
)
def test_bad_keys_are_refused_before_any_work(keys, words):
    write_inputs()
    with pytest.raises(PrepError, match=words):
        convert(**keys)
    assert not Path("out").exists()


def test_a_chat_without_a_reply_gives_its_prompt():
    write_inputs()
    Path("model/chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    chats = ({"messages": [{"role": "user", "content": row}]} for row in rows(4, 0))
    Path("text.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    tokens = sum(
        len(tokenizer.encode(row + tokenizer.eos_token, add_special_tokens=False)) for row in rows(1, 0)
    )
    [made] = convert(calibration_samples=1, calibration_length=10_000)
    assert f"on {tokens} tokens" in figures(made)["calibrated"]


def test_an_unknown_architecture_and_a_weight_with_nan_are_refused_by_name():
    write_inputs()
    tensors = load_file("model/model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(tensors, "model/model.safetensors")
    with pytest.raises(PrepError, match=r"layers\.1\.mlp\.up_proj\.weight.* holds NaN"):
        convert(calibration_samples=2)
    models_made.edit("model/config.json", model_type="novel", architectures=["Novel"])
    with pytest.raises(PrepError, match="novel, which transformers cannot build"):
        convert(out="other")


@pytest.mark.peer
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Gemma2ForCausalLM", {"head_dim": 32, "sliding_window": 16}),
        ("Phi3ForCausalLM", {}),
        ("GPTNeoXForCausalLM", {}),
        (
            "Qwen2MoeForCausalLM",
            EXPERTS | {"num_experts": 2, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 64},
        ),
    ],
)
def test_other_architectures_gain_in_transformers_with_compressed_tensors(name, settings):
    source = write_inputs(name, **settings)
    rounded()
    assert convert()[0].stats["calibration"]["calibrated"] >= 8
    ours, plain = (type(source).from_pretrained(f"{each}/w4a16") for each in ("out", "rounded"))
    assert kl(source, ours) < 0.7 * kl(source, plain)


@pytest.mark.parametrize("variant", ["w4a16", "gguf_q4_0"])
@pytest.mark.parametrize("shard_size, ranks", [(None, 1), ("20kB", 1), ("20kB", 2)])
def test_a_file_is_not_continued_from_another_calibration(monkeypatch, variant, shard_size, ranks):
    write_inputs()
    keys = {"calibration_samples": 4, "shard_size": shard_size, "save_as": "model"}
    [whole] = convert(variant, "whole", **keys)
    monkeypatch.setattr("prep.engine.stream.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("prep.quant.converter._ERRORS_PER_RECORD", 1)
    monkeypatch.setattr("prep.quant.computing._BATCH_VALUES", 1)
    rows_of = CalibratedWeights.rows

    def stopping(self, name, *span):
        if "layers.1.mlp" in name:
            raise KeyboardInterrupt
        return rows_of(self, name, *span)

    with monkeypatch.context() as elsewhere:  # as on another kind of CPU, which chooses other codes
        elsewhere.setattr(block_calibration, "_HELD_OUT", 2)
        elsewhere.setattr(CalibratedWeights, "rows", stopping)
        with pytest.raises(KeyboardInterrupt):
            convert(["fp16", variant], **keys)
    for rank in reversed(range(ranks)):  # the parts were in fp16's work folder
        made = convert(variant, layout={"rank": rank, "world_size": ranks}, **keys)
    [resumed] = made
    assert resumed.as_input().version == whole.as_input().version and resumed.stats == whole.stats


@pytest.mark.parametrize("shard_size", [None, "20kB"])
def test_a_clusters_workers_know_which_calibration_they_write(nodes, shard_size):  # noqa: F811
    write_inputs()
    keys = {"variants": ["w4a16", "gguf_q4_0"], "calibration_samples": 4, "shard_size": shard_size}
    alone, spread = convert(out="alone", **keys), convert(layout="ray", **keys)
    assert [[(f.sha256, f.info) for f in each.files if f.info] for each in alone] == [
        [(f.sha256, f.info) for f in each.files if f.info] for each in spread
    ]


def test_a_lost_shard_does_not_join_those_of_another_calibration(monkeypatch):
    write_inputs()
    keys = {"calibration_samples": 4, "shard_size": "20kB"}
    convert(out="whole", **keys)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(block_calibration, "_HELD_OUT", 2)
        convert(**keys)
    assert contents("out/w4a16") != contents("whole/w4a16")
    max(Path("out/w4a16").glob("model-*.safetensors")).unlink()
    convert(**keys)
    assert contents("out/w4a16") == contents("whole/w4a16")
    run("verify", input="out")


def test_more_samples_are_not_advised_for_experts_that_are_never_calibrated():
    sizes = {"num_local_experts": 4, "intermediate_size_mlp": 96, "head_dim": 16}
    write_inputs("Llama4ForCausalLM", **sizes)
    [warning] = [each for each in warnings(convert()[0]) if "rounded" in each]
    assert "24 of 38 layers" in warning and "Llama 4" in warning and "samples" not in warning
