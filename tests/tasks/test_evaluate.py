"""`task=evaluate` gives the figures that plain transformers gives."""

import json
import math
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import prep
from prep.core.errors import InputError, PrepError, SettingsError
from prep.inference import evaluation, scoring
from prep.inference.activations import InputRounding
from prep.inference.runner import Runner
from prep.quant.variants import VARIANTS
from prep.tasks.evaluate import TASK
from tests.faults import jobs

SIZES = {"vocab_size": 260, "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
SAMPLES, LENGTH = 6, 24


def save_model(folder, tokenizer, family="llama", seed=0, **settings):
    torch.manual_seed(seed)
    own = SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 2, "initializer_range": 0.08} | settings
    config = transformers.AutoConfig.for_model(family, **own)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    for make in jobs.texts, jobs.chats, jobs.tokenizer:
        make(folder, 0)
    for seed, name in enumerate(["model", "other"]):
        save_model(folder / name, folder / "tokenizer", seed=seed)
    return folder


def evaluate(made, *inputs, data="texts/a.jsonl", **keys):
    keys = {"reference": made / "model", "max_samples": SAMPLES, "max_length": LENGTH, "out": "scores"} | keys
    dataset = {"path": str(made / data)}
    prep.run("evaluate", input=list(map(str, inputs)), dataset=dataset, device="cpu", tracking="none", **keys)
    return json.loads(Path(keys["out"], "evaluation.json").read_text())


def convert(source, variants, out="variants", **keys):
    prep.run("convert", input=source, variants=variants, out=out, tracking="none", **keys)


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def text_ids(made):
    tokenizer = transformers.AutoTokenizer.from_pretrained(made / "tokenizer")
    rows = map(json.loads, (made / "texts/a.jsonl").read_text().splitlines()[:SAMPLES])
    return [tokenizer(row["text"])["input_ids"][:LENGTH] for row in rows]


@torch.no_grad()
def by_transformers(reference, model, rows):
    p, q = (
        torch.cat([each(torch.tensor([ids])).logits[0, :-1] for ids in rows]).double().log_softmax(1)
        for each in (reference, model)
    )
    targets = torch.tensor([token for ids in rows for token in ids[1:]])
    return {
        "perplexity": math.exp(torch.nn.functional.nll_loss(q, targets)),
        "kl": float((p.exp() * (p - q)).sum(1).mean()),
        "same_top_token": float((p.argmax(1) == q.argmax(1)).double().mean()),
    }


def figures(row):
    return {name: row[name] for name in ("perplexity", "kl", "same_top_token")}


def test_the_figures_are_those_of_transformers_and_the_reference_runs_once(made, monkeypatch):
    loads, loaded = [], Runner.loaded
    monkeypatch.setattr(Runner, "loaded", lambda self, n: loads.append(self.stored.shown) or loaded(self, n))
    other, same = evaluate(made, made / "other", made / "model")
    reference, rows = load(made / "model"), text_ids(made)
    assert len(set(map(len, rows))) > 1
    assert figures(other) == pytest.approx(by_transformers(reference, load(made / "other"), rows), rel=1e-4)
    assert figures(same) == pytest.approx(by_transformers(reference, reference, rows), rel=1e-4)
    assert other["input"] == str(made / "other")
    assert other["bytes"] == (made / "other/model.safetensors").stat().st_size
    assert all(other[f"{n}_interval"][0] < other[n] < other[f"{n}_interval"][1] for n in ("kl", "perplexity"))
    assert loads == [str(made / "model")] * 2 + [str(made / "other")] * 2


def test_chats_go_through_the_template_and_units_change_nothing(made, monkeypatch):
    monkeypatch.setattr(scoring, "UNIT_TOKENS", 100)
    monkeypatch.setattr(scoring, "_HEAD_TOKENS", 40)
    tokenizer = transformers.AutoTokenizer.from_pretrained(made / "tokenizer")
    chats = map(json.loads, (made / "chats.jsonl").read_text().splitlines()[:SAMPLES])
    rows = [tokenizer.apply_chat_template(chat["messages"])["input_ids"] for chat in chats]
    [row] = evaluate(made, made / "other", data="chats.jsonl", max_length=512)
    expected = by_transformers(load(made / "model"), load(made / "other"), rows)
    assert figures(row) == pytest.approx(expected, rel=1e-4)


def test_a_bare_file_takes_the_config_of_the_reference(made):
    shutil.copy(made / "other/model.safetensors", "weights.safetensors")
    torch.save(load_file("weights.safetensors"), "weights.pt")
    folder, *files = evaluate(made, made / "other", "weights.safetensors", "weights.pt")
    assert [figures(each) for each in files] == [figures(folder)] * 2
    assert files[0]["input"] == "weights.safetensors"
    with pytest.raises(SettingsError, match="base_model="):
        evaluate(made, "weights.pt", reference="weights.safetensors", out="bare")


def int8_per_token(module, args):
    scale = args[0].abs().amax(-1, keepdim=True) / 127.5
    return (args[0] / scale).round().clamp(-128, 127) * scale


def test_w8a8_is_scored_with_its_activations_rounded(made):
    convert(made / "model", "w8a8")
    state, model = load_file("variants/w8a8/model.safetensors"), load(made / "model")
    for name, layer in model.named_modules():
        if (scale := state.get(f"{name}.weight_scale")) is not None:
            layer.weight.data = state[f"{name}.weight"] * scale.float()
    weights_alone = by_transformers(load(made / "model"), model, text_ids(made))
    for name, layer in model.named_modules():
        if f"{name}.weight_scale" in state:
            layer.register_forward_pre_hook(int8_per_token)
    [row] = evaluate(made, "variants/w8a8")
    expected = by_transformers(load(made / "model"), model, text_ids(made))
    assert row["quantised_activations"] and row["kl"] == pytest.approx(expected["kl"], rel=0.1)
    assert row["kl"] > 1.5 * weights_alone["kl"]


def test_max_kl_fails_the_job_but_keeps_the_figures_and_is_not_part_of_the_request(made, monkeypatch):
    with pytest.raises(PrepError, match=r"above max_kl=0.001 for .*other \("):
        evaluate(made, made / "model", made / "other", max_kl=0.001)
    kl = json.loads(Path("scores/evaluation.json").read_text())[1]["kl"]
    monkeypatch.setattr(scoring, "Scorer", None)
    evaluate(made, made / "model", made / "other", max_kl=kl * 1.01)
    with pytest.raises(PrepError, match="above max_kl"):
        evaluate(made, made / "model", made / "other", max_kl=kl * 0.99)


def test_the_report_plots_each_input(made):
    from prep.engine.manifest import manifests_in
    from prep.tracking.report import render

    shutil.copytree(made / "other", "a<b>")
    evaluate(made, made / "model", "a<b>")
    page = render(TASK.report("x", list(manifests_in(Path("scores")))))
    assert page.count("<circle") == 2 and "a&lt;b&gt;</text>" in page and "a<b>" not in page


def swap_two_tokens(folder):
    spec = json.loads((folder / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(spec))


def configured(**settings):
    def change(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (swap_two_tokens, "different vocabularies: the token a "),
        (configured(model_type="mine", architectures=["Mine"]), "type mine, which transformers cannot build"),
        (configured(num_hidden_layers=3), "would be random"),
        (lambda folder: save_model(folder, folder.parent / "none", vocab_size=200), "another vocabulary"),
    ],
)
def test_a_bad_input_is_refused_before_any_model_runs(made, monkeypatch, damage, message):
    Path("none").mkdir()
    damage(Path(shutil.copytree(made / "model", "bad")))
    monkeypatch.setattr(scoring, "Runner", None)
    with pytest.raises(InputError, match=message):
        evaluate(made, made / "other", "bad")


def test_bad_rows_empty_data_and_nan_are_named(made):
    for number, (text, message) in enumerate(
        [('{"text": "the a"}\n{"text"\n', "row 1"), ('{"text": "a"}\n', "no row")]
    ):
        Path(f"{number}.jsonl").write_text(text)
        with pytest.raises(InputError, match=message):
            evaluate(made, made / "other", data=Path(f"{number}.jsonl").absolute())
    state = load_file(made / "model/model.safetensors")
    state["model.norm.weight"][0] = math.nan
    save_file(state, "nan.safetensors")
    with pytest.raises(InputError, match=r"nan\.safetensors or the reference gives NaN"):
        evaluate(made, "nan.safetensors")


@pytest.mark.parametrize("count", [2, 3, 4, 10, 200])
def test_intervals_of_equal_samples_are_those_of_students_t(count):
    stats = pytest.importorskip("scipy.stats")
    means = torch.rand(count, generator=torch.manual_seed(count)).tolist()
    mean, margin = evaluation.mean_and_margin([7 * each for each in means], [7] * count)
    low, high = stats.ttest_1samp(means, 0).confidence_interval()
    assert (mean, margin) == pytest.approx(((low + high) / 2, (high - low) / 2), rel=2e-3)


WINDOW = {"head_dim": 64, "query_pre_attn_scalar": 32, "sliding_window": 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GGUF_FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4},
    "gemma2": WINDOW,
    "gemma3_text": WINDOW,
    "phi3": {"pad_token_id": 0, "eos_token_id": 0},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_a_gguf_file_in_bf16_equals_its_source_and_quantised_ones_do_not(made, family):
    save_model(Path("source"), made / "tokenizer", family, **GGUF_FAMILIES[family])
    convert("./source", "gguf_bf16,gguf_q8_0,gguf_q4_0", name="m")
    files = [f"variants/m_gguf_{kind}.gguf" for kind in ("bf16", "q8_0", "q4_0")]
    exact, eight, four = evaluate(made, *files, reference="./source")
    assert 5 * exact["kl"] < eight["kl"] < four["kl"] / 5 and exact["kl"] < 1e-6
    assert four["bytes"] == Path(files[2]).stat().st_size


@pytest.mark.slow
def test_a_token_with_nul_which_gguf_leaves_out_is_no_other_vocabulary(made):
    save_model(Path("source"), made / "tokenizer", vocab_size=288)
    tokenizer = tokenizers.Tokenizer.from_file("source/tokenizer.json")
    tokenizer.add_tokens(["a\0"])
    tokenizer.save("source/tokenizer.json")
    convert("./source", "gguf_bf16")
    assert evaluate(made, "./variants", reference="./source")[0]["kl"] < 1e-6


@pytest.mark.slow
def test_a_gguf_file_is_held_to_the_config_and_the_vocabulary(made):
    convert(made / "model", "gguf_bf16", name="m", shard_size="1MB")
    first = min(Path("variants").glob("*.gguf"))
    [row] = evaluate(made, made / "model", reference=first)
    assert row["kl"] < 1e-6
    damages = {swap_two_tokens: "different vocabularies", configured(rms_norm_eps=0.1): "rms_epsilon is"}
    for number, (damage, message) in enumerate(damages.items()):
        damage(Path(shutil.copytree(made / "model", f"bad{number}")))
        with pytest.raises(InputError, match=message):
            evaluate(made, first, reference=f"bad{number}", out="refused")


@pytest.mark.slow
def test_every_variant_is_scored_and_fewer_bits_score_worse(made):
    names = [name for name in VARIANTS if not name.startswith("gguf")]
    convert(made / "model", names, save_as="model")
    paths = [Path("variants", name) for name in names]
    rows = dict(zip(names, evaluate(made, *paths), strict=True))
    kl = {name: row["kl"] for name, row in rows.items()}
    assert kl["bf16"] == 0 <= kl["fp16"] < 1e-8
    eight, floats = ("w8a8", "int8", "int8_convrot"), ("fp8", "mxfp8", "fp8_dynamic", "fp8_block")
    four = ("w4a16", "nvfp4", "nvfp4a16", "mxfp4a16")
    assert 0 < max(map(kl.get, eight)) < min(map(kl.get, floats))
    assert max(map(kl.get, floats)) < min(map(kl.get, four))
    assert {name for name, row in rows.items() if row["quantised_activations"]} == {*eight, *floats, "nvfp4"}


@pytest.mark.slow
def test_the_inputs_of_quantised_experts_are_rounded_too(made, monkeypatch):
    save_model(Path("source"), made / "tokenizer", "qwen3_moe", **EXPERTS)
    convert("./source", "fp8_dynamic")
    widths, apply = set(), InputRounding.apply
    monkeypatch.setattr(InputRounding, "apply", lambda self, x: widths.add(x.shape[-1]) or apply(self, x))
    [row] = evaluate(made, "variants", reference="./source")
    assert widths == {SIZES["hidden_size"], EXPERTS["moe_intermediate_size"]} and 0 < row["kl"] < 0.1


@pytest.mark.slow
def test_activations_that_are_not_simulated_are_refused(made):
    convert(made / "model", "fp8_dynamic")
    settings = json.loads(Path("variants/fp8_dynamic/config.json").read_text())["quantization_config"]
    cache = {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    configured(quantization_config=settings | cache)(Path("variants/fp8_dynamic"))
    with pytest.raises(InputError, match="a quantised KV cache, which prep does not simulate"):
        evaluate(made, "variants/fp8_dynamic")


@pytest.mark.slow
def test_servable_model_evaluates_every_variant_and_its_gate_holds(made, monkeypatch):
    from prep.cli import sweep
    from prep.cli.main import main

    reports, report = [], sweep.pipeline_report
    monkeypatch.setattr(
        sweep, "pipeline_report", lambda *given: reports.append(report(*given)) or reports[-1]
    )
    words = ["experiment=servable_model", f"steps.merged.input={made}/model", "out=o"]
    words += [f"steps.evaluate.dataset={made}/chats.jsonl", "steps.evaluate.max_samples=4"]
    words += [f"steps.small.calibration={made}/texts"]
    assert main([*words, "steps.evaluate.max_kl=1e-5"]) == 1
    sections = {each.title: each for each in reports[-1].sections}
    assert [row[1] for row in sections["Steps"].rows] == ["built"] * 3 + ["failed"]
    variants = {"bf16", "fp8_dynamic", "w4a16", "gguf_q8_0", "gguf_q4_k_m"}
    assert {row[1] for row in sections["Variants"].rows} == variants
    assert {row[1] for row in sections["Variants"].rows if row[4]} >= {"w4a16", "gguf_q4_k_m"}
    scored = {
        row[0].removeprefix("model_").removesuffix(".gguf") for row in sections["evaluate: Quality"].rows
    }
    assert scored == variants
    assert any("The figures rest on" in row[2] for row in sections["Warnings"].rows)
    [row] = (
        each for each in json.loads(Path("o/evaluate/evaluation.json").read_text()) if "w4" in each["input"]
    )
    assert f"| {row['kl']:.4f} |" in Path("o/small/w4a16/README.md").read_text()
    assert main([*words, "steps.evaluate.max_kl=5", "tracking=none"]) == 0
