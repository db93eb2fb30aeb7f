"""The methods of `average` beyond the mean, against the papers' formulas in torch, and against mergekit."""

import functools
import importlib
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import prep
from prep.checkpoints import averaging_loops
from tests import models_made
from tests.safetensors_made import contents, run


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    monkeypatch.setattr(averaging_loops, "_SPAN_VALUES", 1000)


def family(dtype=torch.bfloat16, count=3, change=0.02):
    """Return a base and its fine-tunes. In bf16 many of their changes have the same size."""
    generator = torch.Generator().manual_seed(0)
    base = {"w": torch.randn(70, 61, generator=generator), "b": torch.randn(3, generator=generator)}
    tuned = [
        {name: each + change * torch.randn(each.shape, generator=generator) for name, each in base.items()}
        for _ in range(count)
    ]
    return [{name: each.to(dtype) for name, each in state.items()} for state in (base, *tuned)]


def merged(base, tuned, out="out", **keys):
    names = [f"{number}.safetensors" for number in range(len(tuned))]
    for name, state in zip([*names, "base.safetensors"], [*tuned, base], strict=True):
        if state and not Path(name).exists():
            save_file(state, name)
    run("average", input=names, base_model=base and "base.safetensors", out=out, **keys)
    return load_file(f"{out}/merged.safetensors")


def elected(deltas, weights, normalise):
    factors = torch.tensor(weights).view(-1, *[1] * deltas[0].ndim)
    weighted = torch.stack(deltas) * factors
    agrees = weighted.sign() == torch.where(weighted.sum(0) >= 0, 1, -1)
    divisor = (factors * agrees).sum(0) if normalise else torch.tensor(1.0)
    return (weighted * agrees).sum(0) / torch.where(divisor == 0, 1, divisor)


def test_task_arithmetic_adds_and_subtracts_changes():
    base, one, other = family(torch.float32, 2)
    found = merged(base, [one, other], method="task_arithmetic", weights=[1.5, -0.25])
    torch.testing.assert_close(
        found, {n: b + 1.5 * (one[n] - b) - (other[n] - b) / 4 for n, b in base.items()}
    )


@pytest.mark.parametrize("density", [1e-9, 0.2, 0.97, 1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_ties_keeps_exactly_the_largest_changes_and_the_first_of_equal_ones(density, dtype):
    base, *tuned = family(dtype)
    found = merged(base, tuned, method="ties", density=density, weights=[0.6, 0.4, 1.0])
    for name, start in base.items():
        deltas = [state[name].float() - start.float() for state in tuned]
        for delta in deltas:
            order = delta.abs().flatten().argsort(descending=True, stable=True)
            delta.view(-1)[order[max(1, int(density * delta.numel())) :]] = 0
        assert torch.equal(found[name], (start + elected(deltas, [0.6, 0.4, 1.0], True)).to(dtype))


def dare_masks(base, tuned, **keys):
    alone = [merged(base, tuned, f"alone{n}", weights=[1 - n, n], **keys) for n in range(2)]
    return [each["w"] != base["w"] for each in alone]


def test_dare_drops_independently_at_the_density_and_keeps_the_l1_norm():
    base, *tuned = family(torch.float32, 2, change=1)
    keys = {"method": "dare_ties", "density": 0.3}
    masks = dare_masks(base, tuned, **keys)
    shares = [each.float().mean().item() for each in (*masks, masks[0] & masks[1])]
    assert shares == pytest.approx([0.3, 0.3, 0.09], abs=0.025)
    assert not torch.equal(*masks[0].flatten()[:2000].chunk(2))
    deltas = [state["w"] - base["w"] for state in tuned]
    kept = [d * m * d.abs().sum() / (d * m).abs().sum() for d, m in zip(deltas, masks, strict=True)]
    found = merged(base, tuned, weights=[0.5, 0.7], **keys)
    torch.testing.assert_close(found["w"], base["w"] + elected(kept, [0.5, 0.7], False))
    assert not torch.equal(merged(base, tuned, "other", weights=[0.5, 0.7], seed=1, **keys)["w"], found["w"])


def test_slerp_follows_the_arc_and_a_straight_line_between_parallel_tensors():
    one = {
        "arc": torch.tensor([2.0, 0]),
        "line": torch.tensor([1.0, 2]),
        "mask": torch.tensor([-torch.inf, 1]),
    }
    other = one | {"arc": torch.tensor([0, 2.0]), "line": torch.tensor([4.0, 8])}
    found = merged(None, [one, other], method="slerp", weights=[2, 1])
    expected = one | {"arc": torch.tensor([3**0.5, 1]), "line": torch.tensor([2.0, 4])}
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("method", ["ties", "dare_ties"])
def test_the_bytes_do_not_depend_on_spans_workers_or_ranks(method, monkeypatch):
    base, *tuned = family()
    merged(base, tuned, "one", method=method, density=0.4, workers=1)
    monkeypatch.setattr(averaging_loops, "_SPAN_VALUES", 333)
    keys = {"input": [f"{n}.safetensors" for n in range(3)], "base_model": "base.safetensors", "density": 0.4}
    for rank in range(2):
        run("average", **keys, method=method, out="two", workers=3, layout={"rank": rank, "world_size": 2})
    assert contents("one") == contents("two")


@pytest.mark.parametrize("method", ["task_arithmetic", "ties", "dare_ties"])
def test_nan_is_reported_and_shared_infinities_stay(method):
    keys = {"method": method} | ({} if method == "task_arithmetic" else {"density": 0.01})
    base, tuned = family(count=1)
    base["w"][0, 0] = tuned["w"][0, 0] = -torch.inf
    found = merged(base, [tuned], **keys)["w"].flatten()
    assert found[0] == -torch.inf and found[1:].isfinite().all()
    tuned["w"][5, 5] = torch.nan
    save_file(tuned, "0.safetensors")
    with pytest.raises(prep.PrepError, match=r"w holds NaN in \S*0.safetensors"):
        merged(base, [tuned], "other", **keys)


def test_a_result_beyond_float16_is_refused():
    base, tuned = ({"w": torch.tensor([value]).half()} for value in (0.0, 60000.0))
    with pytest.raises(prep.PrepError, match="values that F16 cannot hold"):
        merged(base, [tuned], method="task_arithmetic", weights=[2])


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"method": "ties"}, "base_model"),
        ({"method": "slerp", "input": ["a", "b", "c"]}, "slerp takes two"),
        ({"density": 0.5}, "density is for method=ties or dare_ties"),
        ({"method": "ties", "base_model": "c", "ema": 0.9}, "ema is for method=mean"),
        ({"method": "ties", "base_model": "c", "density": 0}, "above 0"),
        ({"weights": [1, -1]}, "method=task_arithmetic"),
    ],
)
def test_keys_that_do_not_fit_the_method_are_refused(keys, said):
    with pytest.raises(prep.PrepError, match=said):
        run("average", **{"input": ["a", "b"], "out": "out"} | keys)


@pytest.mark.parametrize(("method", "weights"), [("task_arithmetic", [0.5, 0.5]), ("mean", None)])
def test_trainers_files_and_a_base_model_give_a_folder(method, weights):
    models_made.model(folder="base", tie_word_embeddings=True)
    one, other = (models_made.model(seed=seed, tie_word_embeddings=True) for seed in (1, 2))
    torch.save(one.state_dict(), "one.pt")
    torch.save(other.state_dict(), "other.pt")
    run("average", input=["one.pt", "other.pt"], base_model="base", method=method, weights=weights, out="out")
    one.load_state_dict(
        {name: (each + other.state_dict()[name]) / 2 for name, each in one.state_dict().items()}
    )
    models_made.assert_loads_as("out", one)


def test_a_setting_in_which_the_inputs_differ_is_named(capsys):
    models_made.model(folder="a")
    models_made.model(folder="b", seed=1, use_cache=False)
    run("average", input=["a", "b"], method="slerp", out="alike")
    assert "configs differ" not in capsys.readouterr().err
    config = json.loads(Path("b/config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2}}
    Path("b/config.json").write_text(json.dumps(config))
    run("average", input=["a", "b"], method="slerp", out="out")
    said = " ".join(capsys.readouterr().err.split())
    assert "rope_theta=10000.0 and not 500000.0" in said and "rope_type=default and not linear" in said


def test_merge_of_two_fine_tunes_points_to_average():
    for name, state in zip("ab", family(count=1), strict=True):
        save_file(state, f"{name}.safetensors")
    with pytest.raises(prep.PrepError, match="task=average"):
        run("merge", input=["a.safetensors", "b.safetensors"], out="out")


@pytest.mark.peer
@pytest.mark.parametrize("method", ["task_arithmetic", "slerp", "ties"])
def test_the_values_are_mergekits(method, monkeypatch):
    # Among changes of equal size, mergekit keeps those that an unstable sort happens to put first.
    monkeypatch.setattr(torch, "argsort", functools.partial(torch.argsort, stable=True))
    config, merge = (importlib.import_module(f"mergekit.{name}") for name in ("config", "merge"))
    for seed, name in enumerate(["base", "a", "b"]):
        made = models_made.model(vocab_size=3000)
        torch.manual_seed(seed)
        for each in made.parameters():
            each.data += 0.002 * seed * torch.randn_like(each)
        made.bfloat16().save_pretrained(name)
    density = {"density": 0.3} if method == "ties" else {}
    models = [{"model": n, "parameters": {"weight": w} | density} for n, w in (("a", 0.6), ("b", 0.4))]
    theirs = {"models": models, "base_model": "base"}
    if method == "slerp":
        theirs = {"models": [{"model": "a"}, {"model": "b"}], "base_model": "a", "parameters": {"t": 0.4}}
    theirs |= {"merge_method": method, "dtype": "float32", "out_dtype": "bfloat16"}
    options = merge.MergeOptions(copy_tokenizer=False, write_model_card=False, quiet=True)
    merge.run_merge(config.MergeConfiguration.model_validate_json(json.dumps(theirs)), "theirs", options)
    run(
        "average",
        input=["a", "b"],
        base_model="base",
        method=method,
        weights=[0.6, 0.4],
        out="ours",
        **density,
    )
    expected = load_file(next(Path("theirs").glob("*.safetensors")))
    # TIES has the same bits. The sums of the others are float64 here, so a rare value rounds the other way.
    tolerance = {"rtol": 0, "atol": 0} if method == "ties" else {"rtol": 2**-7, "atol": 1e-8}
    torch.testing.assert_close(load_file("ours/model.safetensors"), expected, **tolerance)


@pytest.mark.peer
def test_dare_is_mergekits_given_the_same_random_choice(monkeypatch):
    sparsify = importlib.import_module("mergekit.sparsify")
    base, *tuned = family(torch.float32, 2, change=1)
    keys = {"method": "dare_ties", "density": 0.3}
    mask = dare_masks(base, tuned, **keys)[0]
    monkeypatch.setattr(torch, "bernoulli", lambda _: mask.float())
    delta = sparsify.bernoulli(tuned[0]["w"] - base["w"], 0.3, sparsify.RescaleNorm.l1)
    torch.testing.assert_close(load_file("alone0/merged.safetensors")["w"], base["w"] + delta)
