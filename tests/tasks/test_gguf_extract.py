import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import gguf
import numpy as np
import pytest

import prep
from prep.core.errors import ConflictError, InputError, PrepError, SettingsError
from prep.ggml import report
from tests.gguf_made import ARRAY, PLAIN, Raw, read_f32bin, same_bits, vocabulary, write_gguf, write_split
from tests.hub_server import HubServer
from tests.inspection.made import faults
from tests.servers import FileServer

NAMES = ["token_embd", "blk.0.attn_q", "blk.0.ffn_gate", "blk.10.attn_q", "blk.10.ffn_up", "output_norm"]
TENSORS = {
    f"{name}.weight": np.random.default_rng(seed).normal(size=(3, 8)).astype(np.float32)
    for seed, name in enumerate(NAMES)
}
ONE = np.ones(4, np.float32)
HUGE = {"before": Raw((10**5, 10**6), 0, 4 * 10**11), "wanted": np.arange(250_000, dtype="f4"), "after": ONE}


@pytest.fixture(autouse=True)
def model(own_folder):
    return write_gguf("m.gguf", TENSORS)


def extract(**keys):
    [manifest] = prep.run("gguf_extract", **{"input": "m.gguf", "out": "out", "tracking": "none", **keys})
    return manifest


def infos(manifest):
    return {entry.info["tensor"]: entry.info for entry in manifest.files}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.f32bin")}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"patterns": ["blk.0.ffn_gate", "attn_q"]}, [1, 2, 3]),
        ({"patterns": "blk.?.*"}, [1, 2]),
        ({"patterns": r"re:\d\d|^out", "exclude": "*up*"}, [3, 5]),
        ({"tensors": "all"}, range(6)),
        ({"tensors": "attention"}, [1, 3]),
        ({"tensors": "ffn"}, [2, 4]),
        ({"tensors": "embeddings"}, [0]),
        ({"tensors": "first_block"}, [1, 2]),
        ({"tensors": "all", "patterns": "norm"}, [5]),
    ],
)
def test_patterns_and_presets_choose_tensors(keys, expected):
    extract(**keys)
    head, names = np.array([3, 8], "<i8").tobytes(), [f"{NAMES[at]}.weight" for at in expected]
    assert contents("out") == {n.replace(".", "_") + ".f32bin": head + TENSORS[n].tobytes() for n in names}


@pytest.mark.parametrize("keys", [{}, {"patterns": ["attn_q", "attn_z"]}, {"tensors": "all", "exclude": "x"}])
def test_a_missing_or_unmatched_pattern_lists_tensor_names(keys):
    with pytest.raises(SettingsError, match=r"token_embd\.weight, blk\.0\.attn_q"):
        extract(**keys)
    assert not Path("out").exists()


@pytest.mark.parametrize("order", "<>")
def test_plain_types_keep_their_values_in_either_byte_order(order):
    values = np.array([[-100, 0, 1, 127]])
    bf16 = Raw((4,), 30, (values.astype("f4").view("u4") >> 16).astype(order + "u2").tobytes())
    write_gguf(
        "m.gguf", {code: values.astype(code) for code in PLAIN} | {"bf16": bf16}, order=order, version=2
    )
    extract(tensors="all")
    for name in [*PLAIN, "bf16"]:
        assert read_f32bin(f"out/{name}.f32bin").tolist() == values.tolist()


@pytest.mark.parametrize(("type_id", "order", "why"), [(99, "<", "type 99"), (8, ">", "big-endian Q8_0")])
def test_an_unreadable_tensor_fails_only_when_asked_for(type_id, order, why):
    write_gguf("m.gguf", {"odd": Raw((32,), type_id, 34), "plain": ONE}, order=order)
    with pytest.raises(InputError, match=rf"odd in .*m\.gguf .*{why}"):
        extract(tensors="all")
    assert list(infos(extract(tensors="all", exclude="odd"))) == ["plain"]


def test_f32bin_folds_dimensions_and_npy_keeps_them():
    shapes = {(): (1, 1), (3,): (1, 3), (2, 1, 3, 2, 4): (12, 4), (0, 4): (0, 4), (4, 0): (4, 0)}
    arrays = {f"t{n}": np.arange(np.prod(s), dtype="f2").reshape(s) for n, s in enumerate(shapes)}
    write_gguf("m.gguf", arrays | {"conv": ONE}, [("comfy.gguf.orig_shape.conv", ARRAY, (5, [2, 1, 2]))])
    assert report.sections(extract(tensors="all"))
    extract(tensors="all", save_as="npy")
    for name, array in arrays.items():
        assert read_f32bin(f"out/{name}.f32bin").shape == shapes[array.shape]
        np.testing.assert_array_equal(np.load(f"out/{name}.npy"), array.astype("f4"), strict=True)
    assert np.load("out/conv.npy").shape == (2, 1, 2)


def test_statistics_match_numpy_in_float64_for_any_worker_count():
    random = np.random.default_rng(0)
    normal = random.normal(size=(1100, 1024)).astype("f4")
    holed, quantised = normal.copy(), gguf.quants.quantize(normal, gguf.GGMLQuantizationType.Q5_0)
    holed[:600], holed[700, :2] = np.nan, [np.inf, -np.inf]
    arrays = {"offset": normal + 1e6, "holed": holed, "vast": np.array([3e38, -3e38], "f4"), "flat": ONE}
    stored = {"q": Raw((1024, 1100), 6, quantised.tobytes()), "nan": ONE * np.nan}
    write_gguf("m.gguf", arrays | stored)
    arrays["q"] = gguf.quants.dequantize(quantised, gguf.GGMLQuantizationType.Q5_0)
    found = infos(extract(tensors="all", workers=3))
    assert found == infos(extract(tensors="all", workers=1, out="one"))
    assert (found["nan"]["mean"], found["nan"]["non_finite"]) == (None, 4)
    for name, array in arrays.items():
        finite, info = array[np.isfinite(array)].astype("f8"), found[name]
        assert same_bits(read_f32bin(f"out/{name}.f32bin"), array)
        assert [info["mean"], info["std"]] == pytest.approx([finite.mean(), finite.std()], rel=1e-10)
        assert [info["min"], info["max"]] == [finite.min(), finite.max()]
        assert info["non_finite"] == array.size - finite.size
    counts, expected = np.array(found["q"]["histogram"]), np.histogram(arrays["q"], 32)[0]
    assert counts / counts.sum() == pytest.approx(expected / expected.sum(), abs=0.01)


def test_awkward_names_get_safe_distinct_files_that_map_back():
    names = ["a/b", "a.b", "a_b", "A.B", "../up", "/root", "", "x" * 300, "x" * 301, "\x1b[2J", "模", "nul"]
    write_gguf("m.gguf", {name: ONE * number for number, name in enumerate(names)})
    first = extract(patterns="re:^a/b$").files[0].path
    paths = {entry.info["tensor"]: entry.path for entry in extract(tensors="all").files}
    assert (paths["a/b"], paths["a.b"]) == (first, "a_b.f32bin") and paths["nul"] != "nul.f32bin"
    assert len({path.lower() for path in paths.values()}) == len(contents("out")) == len(names)
    assert [read_f32bin(Path("out", paths[name]))[0, 0] for name in names] == list(range(len(names)))


def test_the_summary_has_the_statistics_and_names_the_scaled_tensors(cli):
    write_gguf(
        "m.gguf", {"up.weight": np.array([2, 8], "f2"), "up.scale": ONE[:1] / 2, "\x1b[2J[/b].weight": ONE}
    )
    done = cli("task=gguf_extract", "input=m.gguf", "patterns=[weight]", env={"COLUMNS": "200"})
    said = done.stdout + done.stderr
    assert re.search(r"up\.weight\W+2\W+F16\W+8 B\w*\W+2\.5\W+1\.5\W+1\W+4\W+0", said), said
    assert re.search(r"their \.scale +up\.weight", said) and "\x1b[2J" not in said


def test_a_scale_is_applied_to_its_tensor_or_to_each_expert_also_from_another_part():
    rng = np.random.default_rng(0)
    experts, factors = rng.normal(size=(5, 601, 352)).astype("f4"), rng.uniform(size=5).astype("f4")
    packed = gguf.quants.quantize(experts, gguf.GGMLQuantizationType.Q8_0)
    weights = {"exps.weight": Raw((352, 601, 5), 8, packed.tobytes()), "q.weight": experts[0], "q.bias": ONE}
    scales = {"exps.scale": factors, "q.scale": factors[:1], "q.input_scale": factors[1:2]}
    router = {"blk.0.ffn_gate_inp.weight": experts[1], "blk.0.ffn_gate_inp.scale": experts[2, 0]}
    first, _ = write_split("s", [weights | router, scales])
    stored = gguf.quants.dequantize(packed, gguf.GGMLQuantizationType.Q8_0)
    right = {
        "exps.weight": stored * factors[:, None, None],
        "q.weight": experts[0] * factors[0],
        "q.bias": ONE,
    }
    for out, wanted in ("out", right | scales | router), ("raw", {"exps.weight": stored}):
        manifest = extract(input=first, tensors="all", out=out, as_stored=out == "raw")
        got = {entry.info["tensor"]: read_f32bin(Path(out, entry.path)) for entry in manifest.files}
        assert all(same_bits(got[name], values) for name, values in wanted.items())


@pytest.mark.parametrize(
    ("siblings", "metadata"),
    [
        ({"up.scale": ONE}, []),
        ({"up.weight_scale_inv": ONE[:1]}, []),
        ({"up.scale": Raw((1,), 99, bytes(4))}, []),
        ({}, [("prism.hadamard.version", 4, 1), ("prism.hadamard.weight_names", ARRAY, (8, ["up.weight"]))]),
    ],
)
def test_a_weight_whose_true_values_are_unclear_is_written_only_as_stored(siblings, metadata):
    write_gguf("m.gguf", {"up.weight": (weight := np.eye(4, dtype="f4")), **siblings}, metadata)
    with pytest.raises(InputError, match=r"(?s)up\.weight .*as_stored=true"):
        extract(patterns="re:weight$")
    extract(patterns="re:weight$", as_stored=True)
    assert same_bits(read_f32bin("out/up_weight.f32bin"), weight)


@pytest.mark.parametrize("kind", ["i4", "i8"])
def test_integers_that_float32_would_change_are_refused(kind):
    write_gguf("m.gguf", {"exact": np.array([2**24, -(2**30)], kind), "odd": np.array([2**24 + 1], kind)})
    with pytest.raises(InputError, match="exclude=odd"):
        extract(tensors="all")
    extract(tensors="all", exclude="odd")
    assert read_f32bin("out/exact.f32bin").tolist() == [[2**24, -(2**30)]]


def test_only_the_unscaled_files_of_an_old_extraction_are_made_again(second_release):
    write_gguf("m.gguf", TENSORS | {"blk.0.attn_q.scale": ONE[:1] * 3})
    second_release("task=gguf_extract", "input=m.gguf", "patterns=attn_q.weight", "out=out")
    scaled, other = sorted(Path("out").glob("*.f32bin"))
    before = other.stat().st_mtime_ns
    [fault] = faults("out")
    assert "scale" in fault and scaled.name in fault and other.name not in fault
    extract(patterns="attn_q.weight")
    assert same_bits(read_f32bin(scaled), TENSORS["blk.0.attn_q.weight"] * 3)
    assert other.stat().st_mtime_ns == before and faults("out") == []


def test_more_tensors_are_added_and_damaged_ones_repaired():
    extract(patterns="attn_q")
    kept, damaged = sorted(Path("out").glob("*.f32bin"))
    before, whole = kept.stat().st_mtime_ns, damaged.read_bytes()
    damaged.write_bytes(b"cut")
    assert extract(patterns="ffn").stats["tensors"] == len(contents("out")) == 4
    assert kept.stat().st_mtime_ns == before and damaged.read_bytes() == whole
    assert extract(patterns="ffn_up").stats["tensors"] == 4


def test_two_models_never_share_a_folder():
    extract(patterns="attn_q")
    write_gguf("m.gguf", {"new": ONE})
    with pytest.raises(ConflictError, match="changed"):
        extract(tensors="all")
    extract(tensors="all", force=True)
    assert list(contents("out")) == ["new.f32bin"]


def test_with_the_model_gone_only_what_was_extracted_is_reused(model):
    extract(patterns="attn_q")
    model.unlink()
    assert len(extract(patterns="attn_q").files) == 2
    with pytest.raises(PrepError, match=r"m\.gguf"):
        extract(patterns="ffn")


def test_ranks_in_any_order_give_the_same_files():
    whole = infos(extract(tensors="all", out="whole"))
    for done, rank in enumerate([2, 0, 1], 1):
        keys = {"layout.rank": rank, "layout.world_size": 3}
        made = prep.run("gguf_extract", input="m.gguf", tensors="all", out="out", tracking="none", **keys)
        assert len(contents("out")) == 2 * done
    assert infos(made[0]) == whole and contents("out") == contents("whole")


@pytest.mark.parametrize(("stop", "workers"), [("kill", 1), ("terminate", 2)])
def test_a_stopped_run_keeps_the_tensors_that_it_had_read(cli, stop, workers):
    write_gguf("m.gguf", {f"t{n}": ONE * n for n in range(30)} | {"last": np.ones(999, "f4")})
    extract(tensors="all", out="whole")
    last = f"bytes={Path('m.gguf').stat().st_size - 4 * 999}-"
    with FileServer(".") as server:
        url = f"{server.url}/m.gguf"
        server.fault_for = lambda request: (
            "hang" if request.headers.get("range", "").startswith(last) else None
        )
        with cli.start(
            "task=gguf_extract", f"input={url}", "tensors=all", "out=out", f"workers={workers}"
        ) as run:
            try:
                while len(contents("out")) < 10 or not any(map(server.fault_for, list(server.requests))):
                    assert run.poll() is None, run.stderr.read()
                    time.sleep(0.02)
                getattr(run, stop)()
                assert run.wait(10) != 0
            finally:
                run.kill()
        kept = {path: path.stat().st_mtime_ns for path in Path("out").glob("*.f32bin")}
        server.fault_for = lambda request: None
        extract(input=url, tensors="all")
    assert contents("out") == contents("whole") and not Path("out/.prep").exists()
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


def test_one_tensor_of_400_gb_costs_its_own_bytes_and_the_header():
    header = write_gguf("head.gguf", {}, vocabulary(20_000)).stat().st_size
    huge = write_gguf("huge.gguf", HUGE, vocabulary(20_000))
    with FileServer(".") as server:
        extract(input=f"{server.url}/huge.gguf", patterns="wanted")
    huge.unlink()
    assert same_bits(read_f32bin("out/wanted.f32bin"), HUGE["wanted"])
    assert server.sent < 1_000_000 + 1.3 * header + 70_000


@pytest.mark.parametrize("ranges", [True, False])
def test_a_split_set_is_read_from_a_server_that_drops_connections(ranges):
    parts = write_split("m", [{}, {"wanted": HUGE["wanted"]}, {"b": ONE}])
    with FileServer(".", ranges=ranges) as server:
        server.faults = [None, None, "drop"]
        extract(input=f"{server.url}/{parts[2]}?token=secret", tensors="all")
    assert same_bits(read_f32bin("out/wanted.f32bin"), HUGE["wanted"])
    assert "secret" not in Path("out/f32bin.prep.json").read_text()


class ModelHub(HubServer):
    def answer(self, handler, request):
        path = request.path.replace("/api/models/", "/api/datasets/")
        request.path = path if path.startswith("/api/") else "/datasets" + path
        return super().answer(handler, request)


def test_a_split_set_on_the_hub_costs_only_the_chosen_tensor(cli, tmp_path):
    with ModelHub(tmp_path / "hub") as hub:
        parts = write_split(hub.commit("org/big") / "m", [{"first": ONE}, HUGE])
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_TOKEN": "", "HF_HUB_OFFLINE": "0"}
        cli("task=gguf_extract", f"input=hf://org/big/{parts[0].name}", "patterns=wanted", "out=out", env=env)
    parts[1].unlink()
    assert same_bits(read_f32bin("out/wanted.f32bin"), HUGE["wanted"])
    assert 1_000_000 < hub.cdn.sent < 1_100_000


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_tensor_larger_than_the_memory_limit_stays_under_it():
    write_gguf("m.gguf", {"large": Raw((4096, 20_000), 12, 4096 * 20_000 // 256 * 144)})
    code = (
        "import prep; prep.run('gguf_extract', input='m.gguf', tensors='all', out='out', workers=64, "
        "tracking='none'); print(open('/proc/self/status').read())"
    )
    status = subprocess.check_output([sys.executable, "-c", code], text=True)
    shutil.rmtree("out")
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 < 300e6


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_example_reader_reads_a_tensor_and_refuses_a_short_one():
    reader = f'#include "{Path(__file__).parents[2]}/examples/f32bin.hpp"'
    main = """
#include <cstdio>
int main(int, char** argv) try {
    Matrix m = read_f32bin(argv[1]);
    std::printf("%d %d %g", int(m.rows), int(m.cols), m.values[1 * m.cols + 2]);
} catch (const std::runtime_error&) { return 7; }
"""
    Path("main.cpp").write_text(reader + main)
    subprocess.run(["c++", "-std=c++11", "-Wall", "-Werror", "main.cpp", "-o", "main"], check=True)
    write_gguf("m.gguf", {"w": np.arange(6, dtype="f2").reshape(2, 3) / 2})
    extract(tensors="all")
    assert subprocess.check_output(["./main", "out/w.f32bin"]) == b"2 3 2.5"
    Path("short").write_bytes(Path("out/w.f32bin").read_bytes()[:-1])
    assert [subprocess.run(["./main", name]).returncode for name in ("short", "missing")] == [7, 7]


def test_warnings_about_lost_values_and_shapes_appear_on_reuse_too(capsys):
    tensors = {
        "nan": ONE * np.nan,
        "wide": np.array([0.1], "f8"),
        "small": np.array([7], "i4"),
        "c": ONE,
    }
    write_gguf("m.gguf", tensors, [("comfy.gguf.orig_shape.c", ARRAY, (5, [2, 2]))])
    for _ in range(2):
        extract(tensors="all")
        said = capsys.readouterr().err
        assert (
            "infinite values in nan." in said and "value of wide, so" in said and "stores c reshaped" in said
        )
