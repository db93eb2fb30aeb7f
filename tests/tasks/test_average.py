import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import prep
from prep.checkpoints import averaging_loops
from tests.safetensors_made import contents, interrupt, run

TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def tensors(seed, rows=5):
    generator = torch.Generator().manual_seed(seed)
    floats = {str(dtype): torch.randn(rows, 33, generator=generator).to(dtype) for dtype in TYPES}
    same = {"ids": torch.arange(7), "mask": torch.ones(2, 2, dtype=torch.bool), "empty": torch.zeros(0, 3)}
    return floats | same | {"scalar": torch.tensor(float(seed))}


def saved(*states):
    names = [f"{number}.safetensors" for number in range(len(states))]
    for name, state in zip(names, states, strict=True):
        save_file(state, name)
    return names


def average(*states, **keys):
    run("average", input=saved(*states), out="out", **keys)
    return load_file("out/merged.safetensors")


@pytest.mark.parametrize("weights", [None, [1, 0, 6], [2.0**1022, 2.0**1023, 2.0**1023]])
def test_the_mean_is_summed_in_float64_and_keeps_each_type(weights):
    states = [tensors(seed, 9000 if weights is None else 5) for seed in range(3)]
    found = average(*states, weights=weights)
    shares = [weight / 2.0**1022 if weight > 9 else weight for weight in weights or [1, 1, 1]]
    assert found.keys() == states[0].keys()
    for name, first in states[0].items():
        total = sum(share * state[name].double() for share, state in zip(shares, states, strict=True))
        mean = total / sum(shares)
        assert found[name].dtype == first.dtype
        assert torch.equal(found[name], (mean if first.itemsize == 8 else mean.float()).to(first.dtype))


def test_an_ema_is_that_of_torch():
    from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

    models = [torch.nn.Linear(4, 4) for _ in range(5)]
    ema = AveragedModel(models[0], multi_avg_fn=get_ema_multi_avg_fn(0.8))
    for model in models:
        ema.update_parameters(model)
    found = average(*(model.state_dict() for model in models), ema=0.8)
    torch.testing.assert_close(found, dict(ema.module.state_dict()))


def test_extreme_values_and_shared_infinities_survive():
    state = {
        str(dtype): torch.tensor([torch.finfo(dtype).max, -torch.inf, 1.5, torch.inf], dtype=dtype)
        for dtype in TYPES
    }
    torch.testing.assert_close(average(state, state, state, weights=[1, 0, 1]), state, rtol=0, atol=0)


def test_types_that_differ_are_widened_with_a_warning(capsys):
    found = average({"w": torch.tensor([1.0]).bfloat16()}, {"w": torch.tensor([2.0**-14]).half()})
    assert found["w"].dtype == torch.float32 and found["w"].item() == 0.5 + 2.0**-15
    assert "differ in the types of 1 tensor," in capsys.readouterr().err


W = torch.ones(2, 2)


@pytest.mark.parametrize(
    ("second", "keys", "said"),
    [
        ({"w": W}, {}, r"1.safetensors lacks ids"),
        ({"w": W, "ids": torch.arange(3), "more": W + 1}, {}, r"0.safetensors lacks more"),
        ({"w": torch.ones(4), "ids": torch.arange(3)}, {}, r"w is F32 \[2, 2\] in .* F32 \[4\] in"),
        ({"w": W, "ids": torch.arange(3.0)}, {}, r"ids is I64 \[3\] in .* F32"),
        ({"w": W, "ids": torch.arange(3) + 1}, {}, "ids is I64, which cannot be averaged, and it differs"),
        ({"w": W * torch.nan, "ids": torch.arange(3)}, {}, r"w holds NaN in \S*1.safetensors"),
        ({"w": W * torch.nan, "ids": torch.arange(3)}, {"weights": [1, 0]}, "w holds NaN"),
        ({"w": W * torch.inf, "ids": torch.arange(3)}, {}, r"w holds an infinity in \S*1.safetensors"),
        ({"w": W.to(torch.float8_e4m3fn), "ids": torch.arange(3)}, {}, "is quantised .*see w"),
        ({"l.weight": W.to(torch.int8), "l.weight_scale": W}, {}, "is quantised .*see l.weight"),
        ({"l.qweight": W.int()}, {}, "GPTQ"),
        ({}, {"weights": [1, 2, 3]}, "2 inputs and 3 weights"),
        ({}, {"weights": [0, 0]}, "all 0"),
        ({}, {"weights": [2, -1]}, "not negative"),
        ({}, {"weights": [1, 2], "ema": 0.5}, "not both"),
        ({}, {"ema": 1}, "between 0 and 1"),
    ],
)
def test_what_cannot_be_averaged_is_named_and_no_file_appears(second, keys, said):
    with pytest.raises(prep.PrepError, match=said):
        average({"w": W, "ids": torch.arange(3)}, second, **keys)
    assert not list(Path().glob("out/*.safetensors"))


def test_one_input_is_refused():
    with pytest.raises(prep.PrepError, match="two or more"):
        average({"w": W})


def test_a_corrected_request_replaces_the_work_of_a_refused_one():
    names = saved({"w": W}, {"w": W * 3}, {"w": W * torch.nan})
    with pytest.raises(prep.PrepError, match="NaN"):
        run("average", input=names, out="out")
    run("average", input=names[:2], out="out")
    assert torch.equal(load_file("out/merged.safetensors")["w"], W * 2)


@pytest.mark.peer
def test_model_folders_give_a_folder_that_transformers_loads():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    models = [LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)) for _ in range(2)]
    models[0].save_pretrained("a", max_shard_size="1kB")
    models[1].save_pretrained("b")
    [made] = run("average", input="a,b", out="out")
    a, b = (model.state_dict() for model in models)
    found = LlamaForCausalLM.from_pretrained("out").state_dict()
    torch.testing.assert_close(dict(found), {name: (a[name] + b[name]) / 2 for name in a})
    run("verify", input="out")
    assert made.stats["shares"] == [0.5, 0.5]


def test_the_chosen_state_of_trainers_checkpoints_is_averaged():
    for step in (1, 2):
        states = {"model": {"module.w": W * step}, "ema": {"module.w": W * 10 * step}}
        torch.save(states | {"step": step}, f"{step}.pt")
    [made] = run("average", input="1.pt,2.pt", state="ema", strip="module.", out="out")
    assert torch.equal(load_file("out/merged.safetensors")["w"], W * 15)
    assert made.stats["state"] == "ema"
    with pytest.raises(prep.PrepError, match="strip: no tensor"):
        run("average", input="1.pt,2.pt", state="ema", strip="other.", out="other")


def test_pipelines_are_averaged_component_by_component():
    for number, root in enumerate([Path("a"), Path("b")]):
        for scale, component in enumerate(["unet", "vae"], 1):
            (root / component).mkdir(parents=True)
            (root / component / "config.json").write_text("{}")
            save_file({"w": W * number * scale}, root / component / "diffusion_pytorch_model.safetensors")
        (root / "model_index.json").write_text(json.dumps({"unet": [], "vae": []}))
    run("average", input="a,b", out="out")
    found = [load_file(f"out/{each}/diffusion_pytorch_model.safetensors")["w"] for each in ("unet", "vae")]
    assert torch.equal(found[0], W / 2) and torch.equal(found[1], W)
    with pytest.raises(prep.PrepError, match="not a pipeline of unet, vae"):
        run("average", input="a,b/vae", out="other")


def test_workers_ranks_and_a_resume_give_the_same_bytes(monkeypatch):
    keys = {"input": saved(*(tensors(seed, 20_000) for seed in range(3))), "ema": 0.7}
    run("average", **keys, out="plain", workers=1)
    for rank in (2, 0, 1):
        run("average", **keys, out="ranks", layout={"rank": rank, "world_size": 3})
    run("average", **keys, out="threads", workers=3)
    later = interrupt(monkeypatch, 25)
    with pytest.raises(KeyboardInterrupt):
        run("average", **keys, out="resumed", workers=1)
    later.clear()
    run("average", **keys, out="resumed")
    assert 0 < sum(later) < 2 * Path("0.safetensors").stat().st_size
    assert contents("plain") == contents("ranks") == contents("threads") == contents("resumed")


@pytest.mark.parametrize("kind", ["bf16", "f16"])
def test_the_compiled_loops_match_numpy_on_every_16_bit_value(kind):
    bits = np.arange(1 << 16, dtype=np.uint16)
    bits = bits[(bits & 0x7FFF) < (0x7F80 if kind == "bf16" else 0x7C00)]
    neighbours = np.where(bits & 0x7FFF, bits - 1, bits)  # whose means are ties
    for other, weight in (neighbours, 0.25), (np.random.default_rng(0).permutation(bits), 0.1):
        total, out = np.empty(len(bits)), np.empty_like(bits)
        getattr(averaging_loops, f"add_{kind}")(bits, 0.25, total, True)
        getattr(averaging_loops, f"add_{kind}")(other, weight, total, False)
        assert getattr(averaging_loops, f"divide_to_{kind}")(total, 0.25 + weight, out)
        dtype = ml_dtypes.bfloat16 if kind == "bf16" else np.float16
        exact = bits.view(dtype).astype(float) * 0.25 + other.view(dtype).astype(float) * weight
        assert total.tobytes() == exact.tobytes()
        assert out.tobytes() == (exact / (0.25 + weight)).astype(np.float32).astype(dtype).tobytes()


@pytest.mark.parametrize("dtype", TYPES)
def test_the_compiled_loops_notice_nan_and_keep_shared_infinities(dtype):
    mask = torch.tensor([0, -torch.inf] * 50, dtype=dtype)
    assert torch.equal(average({"w": mask}, {"w": mask.clone()})["w"], mask)
    with pytest.raises(prep.PrepError, match="NaN"):
        average({"w": torch.zeros_like(mask)}, {"w": mask * 0}, force=True)


@pytest.mark.parametrize(
    "name", ["q.lora_A.weight", "lora_B.default.weight", "lora_unet_q.lora_up.weight", "q.hada_w1_a"]
)
def test_the_factors_of_adapters_are_never_averaged(name):
    with pytest.raises(prep.PrepError, match="lora=A,B"):
        average(*({name: torch.randn(2, 4)} for _ in range(2)))
    frozen = torch.randn(2, 4)
    assert torch.equal(average(*({name: frozen, "w": torch.randn(2)} for _ in range(2)))[name], frozen)


def test_batch_norms_counter_is_the_largest():
    layer, states = torch.nn.BatchNorm1d(3), []
    for _ in range(3):
        layer(torch.randn(4, 3))
        states.append({name: each.clone() for name, each in layer.state_dict().items()})
    found = average(states[0], states[2], states[1])
    assert found["num_batches_tracked"] == 3
    torch.testing.assert_close(found["running_var"], sum(each["running_var"] for each in states) / 3)
