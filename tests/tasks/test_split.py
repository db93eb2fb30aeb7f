import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from prep import PrepError
from tests.safetensors_made import contents, every_kind, interrupt, metadata_of, read, run, tensor, write

SOURCES = [
    "BailingMM2-Ming-Image/BailingMM2-Ming-Image",
    "BailingMM2-Ming-Image-Layer/BailingMM2-Ming-Image-Layer",
]
OUTPUTS = {
    "BailingMM2-Ming-Image/BailingMM2-Ming-Image-Core": "core",
    "ming_image_shared/vision_encoder": "vision",
    "ming_image/conditioning": "conditioning",
    "ming_image_layer/conditioning": "conditioning",
}
VARIANTS = ["bf16", "int8_convrot"]
CORE = {"model.a": tensor("BF16", 5), "model.b": tensor("F32", 16)}
VISION = {"vision.a": tensor("BF16", 3), "linear_proj.a": tensor("U8", 1)}
OWN = [{"mlp.a": tensor("BF16", 4, seed=seed)} for seed in (1, 2)]


def at(stem, variant="bf16"):
    return Path(f"root/{stem}_{variant}.safetensors")


def ming(variants=VARIANTS, core=CORE, metadata=None):
    for variant in variants:
        for source, own in zip(SOURCES, OWN, strict=True):
            write(at(source, variant), core | VISION | own, {"variant": variant} | (metadata or {}))


def test_ming_writes_its_eight_files_under_the_root(cli):
    ming()
    cli("task=split", "input=root")
    assert len(contents("root")) == 4 + 8
    for variant in VARIANTS:
        for (stem, component), tensors in zip(OUTPUTS.items(), [CORE, VISION, *OWN], strict=True):
            assert read(at(stem, variant)) == tensors
            assert metadata_of(at(stem, variant)) == {"variant": variant, "ming_component": component}


def test_another_variant_is_no_conflict_and_a_lost_file_is_made_again():
    ming()
    run("split", input="root", variants="bf16")
    at("ming_image/conditioning").unlink()
    run("split", input="root")
    assert len(contents("root")) == 4 + 8


def test_all_missing_sources_are_named_first():
    ming(["bf16"])
    with pytest.raises(PrepError, match=r"(?s)Image_int8_convrot.*Layer_int8_convrot"):
        run("split", input="root")
    assert len(contents("root")) == 2


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        (CORE | VISION | OWN[1] | {"vision.a": tensor("BF16", 3, seed=9)}, "vision.a .* values differ"),
        (CORE | VISION | OWN[1] | {"model.a": tensor("F16", 5)}, "model.a is BF16"),
        (CORE | VISION | OWN[1] | {"model.a": tensor("BF16", 5, 1)}, r"model.a is .*\[5, 1\]"),
        (CORE | VISION | OWN[1] | {"model.c": tensor("U8")}, "only one has model.c"),
        (CORE | OWN[1], "vision is empty"),
        (CORE | VISION, "conditioning is empty"),
    ],
)
def test_a_difference_in_the_last_variant_is_named_and_leaves_no_output(tensors, named):
    ming()
    write(at(SOURCES[1], "int8_convrot"), tensors)
    before = contents("root")
    with pytest.raises(PrepError, match=named):
        run("split", input="root")
    assert contents("root") == before


def test_another_tools_file_is_adopted_untouched_if_right_and_replaced_only_by_force():
    ming(["bf16"])
    core, vision, *_ = map(at, OUTPUTS)
    write(core, dict(reversed(CORE.items())), {"ming_component": "core", "variant": "bf16"})
    write(
        vision,
        VISION | {"vision.a": tensor("BF16", 3, seed=9)},
        {"ming_component": "vision", "variant": "bf16"},
    )
    before = core.stat().st_mtime_ns, core.read_bytes()
    with pytest.raises(PrepError, match=r"vision\.a differs"):
        run("split", input="root", variants="bf16")
    run("split", input="root", variants="bf16", force=True)
    assert (core.stat().st_mtime_ns, core.read_bytes()) == before
    assert read(vision) == VISION


def test_a_split_whose_files_all_exist_only_records_them():
    ming(["bf16"])
    [made] = run("split", input="root", variants="bf16")
    before = contents("root")
    made.path.unlink()
    [again] = run("split", input="root", variants="bf16", workers=2)
    assert [(e.path, e.sha256) for e in again.files] == [(e.path, e.sha256) for e in made.files]
    assert contents("root") == before


def test_an_existing_file_does_not_hide_that_the_sources_differ():
    ming(["bf16"])
    write(at(SOURCES[1]), CORE | VISION | OWN[1] | {"model.a": tensor("BF16", 5, seed=9)})
    write(at(next(iter(OUTPUTS))), CORE, {"ming_component": "core", "variant": "bf16"})
    with pytest.raises(PrepError, match=r"model\.a is to be shared"):
        run("split", input="root", variants="bf16")


def test_an_existing_file_must_list_its_quantised_layers_and_may_list_more():
    listed = {"_quantization_metadata": json.dumps({"layers": {"model.q": {}, "elsewhere": {}}})}
    core, metadata = {"model.q.weight": tensor("I8", 2)}, {"ming_component": "core", "variant": "bf16"}
    ming(["bf16"], core, listed)
    path = write(at(next(iter(OUTPUTS))), core, metadata)
    with pytest.raises(PrepError, match="_quantization_metadata"):
        run("split", input="root", variants="bf16")
    write(path, core, metadata | listed)
    assert run("split", input="root", variants="bf16")[0].stats["adopted"] == 1


def test_convert_in_place_feeds_split():
    weight = np.random.default_rng(0).normal(size=(256, 256)).astype(ml_dtypes.bfloat16)
    ming(["bf16"], {"model.layers.0.q_proj.weight": ("BF16", [256, 256], weight.tobytes())})
    for source in SOURCES:
        run("convert", input=at(source), out=at(source).parent)
    run("split", input="root")
    core, vision, *own = (at(stem, "int8_convrot") for stem in OUTPUTS)
    assert {name.split(".")[-1] for name in read(core)} == {"weight", "weight_scale", "comfy_quant"}
    for source, rest in zip(SOURCES, own, strict=True):
        assert read(core, vision, rest) == read(at(source, "int8_convrot"))


def test_an_interrupted_split_resumes_and_ranks_complete_it(monkeypatch):
    core = {"model.a": tensor("U8", 4_000_000)}
    ming(["bf16"], core)
    keys, later = {"input": "root", "variants": "bf16", "workers": 1}, interrupt(monkeypatch, reads=4)
    with pytest.raises(KeyboardInterrupt):
        run("split", **keys)
    for rank in (1, 0):
        run("split", layout={"rank": rank, "world_size": 2}, **keys)
    assert sum(later) < 8_000_000
    assert read(at(next(iter(OUTPUTS)))) == core


RECIPE = """
sources: {a: a.safetensors, b: b.safetensors}
groups:
  trunk: {prefixes: [model.], shared: true, path: trunk.safetensors, metadata: {part: 1}}
  head: {path: "heads/{source}.safetensors"}
"""


@pytest.fixture
def pair():
    return [write(f"root/{name}.safetensors", CORE | own) for name, own in zip("ab", OWN, strict=True)]


def test_a_recipe_of_ones_own(pair, cli):
    Path("mine.yaml").write_text(RECIPE)
    cli("task=split", "input=root", "recipe=mine.yaml")
    assert read("root/trunk.safetensors") == CORE and read("root/heads/b.safetensors") == OWN[1]
    assert metadata_of("root/trunk.safetensors") == {"part": "1"}


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("prefixes", "prefix", "Did you mean prefixes"),
        ("trunk.safetensors", "../trunk.safetensors", "below the root"),
        ("trunk.safetensors", "a.safetensors", "never overwritten"),
        ("{source}", "one", "same path"),
        ("head: {", "head: {prefixes: [x.], ", "No group takes mlp.a"),
        ("groups:", "groups: [", "not valid YAML"),
    ],
)
def test_a_faulty_recipe_is_refused(pair, old, new, named):
    Path("mine.yaml").write_text(RECIPE.replace(old, new))
    with pytest.raises(PrepError, match=named):
        run("split", input="root", recipe="mine.yaml", force=True)


def test_auto_shares_what_is_identical_and_merge_restores_each_source():
    sources = {
        name: every_kind()
        | {"q.weight": tensor("I8", 4), "q.weight_scale": tensor("F32", seed=n), name: tensor("U8")}
        for n, name in enumerate("abc")
    }
    paths = [
        write(f"{name}.safetensors", each, {"of": name, "format": "pt"}) for name, each in sources.items()
    ]
    [manifest] = run("split", input=paths, recipe="auto", out="parts")
    assert read("parts/shared.safetensors") == every_kind()
    assert manifest.stats["bytes_saved"] == 2 * sum(len(data) for _, _, data in every_kind().values())
    for name, tensors in sources.items():
        run(
            "merge",
            input=["parts/shared.safetensors", f"parts/{name}_rest.safetensors"],
            name=name,
            out="back",
        )
        assert read(f"back/{name}.safetensors") == tensors
        assert metadata_of(f"back/{name}.safetensors") == {"of": name, "format": "pt"}


def test_auto_gives_back_a_model_folder_also_from_an_empty_remainder():
    for name, own in [("base", {}), ("tuned", OWN[0])]:
        write(f"{name}/model.safetensors", CORE | own)
        Path(name, "config.json").write_text(json.dumps({"name": name}))
    run("split", input=["base", "tuned"], recipe="auto", out="parts")
    run("merge", input=["parts/shared.safetensors", "parts/base"], out="back")
    assert read("back/model.safetensors") == CORE and "base" in Path("back/config.json").read_text()


def test_auto_with_nothing_in_common_is_an_error():
    with pytest.raises(PrepError, match="No tensor is the same"):
        run("split", input=[write(f"{n}.safetensors", OWN[n]) for n in (0, 1)], recipe="auto", out="out")
