import builtins
import collections
import io
import json
import os
import re
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import prep
from prep.chat.layouts import RowBatch, draft_content, draft_files
from prep.chat.trainers import DATA, INFO, STATE
from prep.engine.manifest import manifests_in
from prep.inference import matmul, transformers_backend
from prep.inference.payload import Payload
from prep.inference.transformers_backend import TransformersBackend

ROWS = [[n + 1, *np.random.default_rng(n).integers(20, 60, 19 + n % 3).tolist()] for n in range(10)]
"""A row's first id is its number plus one."""
OUT = Path("samples/hidden_states")
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}


def llama(folder, seed):
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=8, **SIZES))
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return llama(tmp_path_factory.mktemp("model"), 0)


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return llama(tmp_path_factory.mktemp("other"), 1)


def save_samples(rows):
    """Write samples without a manifest, as speculators does."""
    (folder := Path("samples")).mkdir(exist_ok=True)
    batches = []
    for part in filter(None, (rows[:4], rows[4:])):
        ids, lengths = np.array([each for row in part for each in row], int), np.array(list(map(len, part)))
        batches.append(RowBatch(ids, np.ones(len(ids), bool), lengths, np.ones(len(part), int)))
    (folder / DATA).write_bytes(b"".join(draft_content(batches)))
    for name in STATE, INFO:
        (folder / name).write_bytes(draft_files("0" * 64, {})[name])


@pytest.fixture
def run(model):
    def run(**keys):
        usual = {"input": "samples", "model": model, "device": "cpu", "workers": 1, "tracking": "none"}
        return next(iter(prep.run("hidden_states", **usual | keys)), None)

    save_samples(ROWS)
    return run


class Passes:
    """Records the row numbers of each forward pass. `fault` may raise, or corrupt the states."""

    def __init__(self):
        self.batches, self.fault = [], lambda numbers, states: None

    def taken(self):
        numbers, self.batches = sorted(number for batch in self.batches for number in batch), []
        return numbers


@pytest.fixture
def passes(monkeypatch):
    seen, forward = Passes(), TransformersBackend._forward

    def spy(self, rows):
        states = forward(self, rows).clone()
        if isinstance(rows[0], np.ndarray):  # not the probe for causality
            seen.batches.append([int(row[0]) - 1 for row in rows])
            seen.fault(seen.batches[-1], states)
        return states

    monkeypatch.setattr(TransformersBackend, "_forward", spy)
    return seen


def path(row, out=OUT):
    return Path(out) / f"hs_{row}.safetensors"


def states(row, out=OUT):
    return load_file(path(row, out))["hidden_states"]


def present():
    return sorted(int(each.stem[3:]) for each in OUT.glob("hs_*.safetensors"))


def times():
    return {each.name: each.stat().st_mtime_ns for each in OUT.glob("hs_*")}


def forget(nameless=False):
    (OUT / "hidden_states.prep.json").unlink()
    for row in present() if nameless else ():
        rewrite(row)


def rewrite(row, change=lambda values: values):
    tensors = {name: each.clone() for name, each in load_file(path(row)).items()}
    save_file(tensors | {"hidden_states": change(tensors["hidden_states"]).contiguous()}, path(row))


def error(ours, theirs):
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())


def test_the_slots_are_the_residual_stream_of_each_row_run_alone(run, model, passes):
    save_samples(rows := [*ROWS, ROWS[3][:7], ROWS[3]])
    made = run(dtype="float32")
    assert passes.taken() == list(range(10))
    reference = transformers.AutoModel.from_pretrained(model)
    reference.norm = torch.nn.Identity()
    for number, ids in enumerate(rows):
        with torch.inference_mode():
            layers = reference(torch.tensor([ids]), output_hidden_states=True).hidden_states
        assert load_file(path(number))["token_ids"].tolist() == ids
        assert error(states(number), torch.stack([layers[at][0] for at in (2, 4, 5, 8)], dim=1)) < 1e-5
    with safe_open(path(0), "pt") as file:
        assert (file.metadata()["model"], file.metadata()["layers"]) == (model, "[2, 4, 5, 8]")
    assert (made.stats["rows"], made.stats["tokens"]) == (12, sum(map(len, rows)))
    assert len(os.listdir(OUT)) == 13


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_float32_matmul_agrees_with_torch(run, dtype, monkeypatch):
    for out, native in {"wide": False, "native": True}.items():
        has = {"amx_bf16": native, "amx_fp16": native}
        monkeypatch.setattr(torch.cpu, "get_capabilities", has.copy)
        mode = matmul.fast_matmul(getattr(torch, dtype), ["cpu"])
        assert isinstance(mode, matmul.Float32Matmul) != native
        run(dtype=dtype, out=out, max_samples=1)
    assert states(0, "wide").dtype == getattr(torch, dtype)
    assert error(states(0, "wide"), states(0, "native")) < 2 * torch.finfo(getattr(torch, dtype)).eps


def test_no_slow_matmul_is_left_in_a_16_bit_pass(model):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if re.search(r"mm\.|linear|matmul|attention", str(func)):
                seen.add(args[0].dtype)
            return func(*args, **kwargs or {})

    seen, loaded = set(), transformers.AutoModel.from_pretrained(model, dtype=torch.bfloat16)
    with Watch(), matmul.Float32Matmul(torch.bfloat16):
        loaded(torch.tensor([ROWS[0]]))
    assert seen == {torch.float32}


def test_fp8_is_stored_with_one_scale_per_token(run):
    run(max_samples=1)
    run(max_samples=1, fp8=True, out="fp8")
    stored = load_file(path(0, "fp8"))
    values, scales = stored["hidden_states"], stored["hidden_states_scales"]
    assert (values.dtype, scales.dtype, scales.shape) == (torch.float8_e4m3fn, torch.float32, (20, 1, 1))
    assert error(values.float() * scales, states(0)) < 0.04


def test_ranks_take_contiguous_ranges_and_the_last_writes_the_manifest(run, passes):
    for rank, rows in {2: [6, 7], 0: [0, 1, 2], 1: [3, 4, 5]}.items():
        assert not manifests_in(OUT)
        made = run(max_samples=8, layout={"rank": rank, "world_size": 3})
        assert passes.taken() == rows
        assert set(rows) <= set(present())
    assert [entry.path for entry in made.files] == [path(row).name for row in range(8)]


def test_more_rows_and_another_world_size_reuse_every_file(run, passes):
    run(max_samples=4, layout={"rank": 1, "world_size": 2})
    run(max_samples=6)
    for rank in range(3):
        made = run(max_samples=99, layout={"rank": rank, "world_size": 3})
    assert len(made.files) == len(run(max_samples=2).files) == 10
    assert passes.taken() == list(range(10))


def test_a_rank_may_have_no_rows(run):
    assert run(max_samples=1, layout={"rank": 1, "world_size": 2}) is None
    assert len(run(max_samples=1, layout={"rank": 0, "world_size": 2}).files) == 1


def test_spelling_out_the_default_layers_is_the_same_request(run):
    assert run(max_samples=1).fingerprint == run(max_samples=1, layers=[2, 4, 5]).fingerprint


@pytest.mark.parametrize("record", ["kept", "lost", "nameless"])
def test_good_files_stay_and_bad_ones_are_redone_and_reported(run, passes, record):
    run()
    if record != "kept":
        forget(nameless=record == "nameless")
    good = states(1).clone()
    rewrite(1, torch.zeros_like)
    rewrite(2, lambda values: values * torch.nan)
    rewrite(3, lambda values: values[:, :3])
    shutil.copy(path(0), path(4))
    os.truncate(path(5), 1000)
    before, _ = times(), passes.taken()
    made = run()
    causes = dict(made.stats["redone_rows"])
    for row, cause in {1: "all zero", 2: "NaN", 3: "slots", 4: "position 0: 1 for 5", 5: ""}.items():
        assert cause in causes.pop(row)
    assert not causes
    assert [row for row in range(10) if times()[path(row).name] != before[path(row).name]] == [1, 2, 3, 4, 5]
    assert made.stats["adopted"] == (0 if record == "kept" else 5)
    assert len(passes.taken()) == (10 if record == "nameless" else 5)
    assert error(states(1), good) < 0.02


@pytest.mark.parametrize(
    ("record", "change"),
    [
        ("kept", "model"),
        ("unfinished", "layers"),
        *(("lost", change) for change in ["model", "layers", "dtype"]),
        *(("nameless", change) for change in ["model", "layers", "slots"]),
    ],
)
def test_files_of_another_job_are_refused_until_force(run, other_model, record, change):
    keys = {
        "model": {"model": other_model},
        "layers": {"layers": [2, 3, 5]},
        "slots": {"layers": [2]},
        "dtype": {"dtype": "float32"},
    }[change] | {"max_samples": 4}
    run(max_samples=4, layout={"rank": 0, "world_size": 2 if record == "unfinished" else 1})
    if record in ("lost", "nameless"):
        forget(nameless=record == "nameless")
    before = times()
    with pytest.raises(prep.PrepError, match="force=true"):
        run(**keys)
    assert times() == before
    run(**keys, force=True)
    run(**keys, out="fresh")
    assert all(torch.equal(states(row), states(row, "fresh")) for row in range(4))


def test_files_of_a_copy_of_the_model_are_kept_on_the_users_word(run, model, passes):
    run()
    forget()
    copy = shutil.copytree(model, Path("copy", Path(model).name).absolute(), copy_function=shutil.copy)
    with pytest.raises(prep.PrepError, match="if that is the same model, trust_files=true"):
        run(model=copy)
    assert run(model=copy, trust_files=True).stats["adopted"] == len(passes.taken()) == 10


def test_force_leaves_no_file_of_the_old_model_beyond_max_samples(run, other_model):
    run()
    forget()
    run(model=other_model, max_samples=2, force=True)
    assert present() == [0, 1]


def test_files_of_another_model_are_refused_beyond_max_samples_too(run, other_model):
    run()
    forget()
    for row in range(5):
        path(row).unlink()
    with pytest.raises(prep.PrepError, match=r"hs_5\.safetensors: it is from"):
        run(model=other_model, max_samples=2)


def test_trainer_files_and_stray_names_change_nothing(run, passes):
    OUT.mkdir()
    strays = ["hs_007.safetensors", "hs_-1.safetensors", "hs_1_0.safetensors", "hs_1.safetensors.lock"]
    strays += ["hs_99.safetensors", "../d2t-256.npy", "../cache-1234.arrow", "../token_freq.pt"]
    run(max_samples=5)
    for name in strays:
        (OUT / name).write_text("mine")
    assert len(run(force=True).files) == len(run().files) == 10
    assert passes.taken() == list(range(10))
    assert {(OUT / name).read_text() for name in strays} == {"mine"}


def test_only_changed_foreign_samples_need_force_and_matching_rows_are_kept(run, passes):
    first = run()
    passes.taken()
    save_samples(ROWS)
    assert run().created == first.created
    save_samples([*ROWS[:9], [10, 5, 5]])
    with pytest.raises(prep.PrepError, match="changed"):
        run()
    assert run(force=True).stats["adopted"] == 9
    assert passes.taken() == [9]


def test_samples_from_prep_may_be_touched_and_copied(run, model, passes):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, "c": 3}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    shutil.copytree(model, "model")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="?").save_pretrained("model")
    Path("text.jsonl").write_text('{"text": "a b c"}\n{"text": "b c a"}\n')
    prep.run("samples", dataset={"path": "text.jsonl"}, model="./model", out="made", tracking="none")
    first = run(input="made", model=None)
    os.utime(Path("made") / DATA, (1, 1))
    shutil.copytree("made", "copy", copy_function=shutil.copy)
    assert {run(input=each, model=None).fingerprint for each in ("made", "copy")} == {first.fingerprint}
    assert passes.taken() == [0, 1]


@pytest.mark.parametrize("state", ["finished", "unfinished", "smaller"])
def test_a_resume_stats_each_recorded_file_once_and_opens_none(run, monkeypatch, state):
    halved = {"layout": {"rank": 0, "world_size": 2}}
    run(**{"finished": {}, "unfinished": halved, "smaller": {"max_samples": 5}}[state])
    calls = collections.Counter()

    def counted(name, function):
        def call(file, *args, **keys):
            if found := re.search(r"hs_([0-4])\.safetensors$", str(file)):
                calls[name, int(found[1])] += 1
            return function(file, *args, **keys)

        return call

    for module, name in [(os, "stat"), (os, "lstat"), (os, "open"), (io, "open"), (builtins, "open")]:
        monkeypatch.setattr(module, name, counted(name, getattr(module, name)))
    assert len(run().files) == 10
    assert calls == {("stat", row): 1 for row in range(5)}


def corrupting(rows):
    def fault(numbers, states):
        states[[at for at, number in enumerate(numbers) if number in rows], 0, 1, 0] = torch.nan

    return fault


def test_a_failed_row_is_retried_and_listed_while_the_others_go_on(run, passes):
    passes.fault = corrupting({4})
    with pytest.raises(prep.PrepError, match=r"1 of 10 rows failed:\n  row 4: it holds 1 NaN .* slots \[1\]"):
        run()
    assert passes.taken().count(4) == 2
    assert present() == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    assert not manifests_in(OUT)
    passes.fault = corrupting(())
    assert len(run().files) == 10
    assert passes.taken() == [4]


def test_a_temporary_failure_loses_no_row(run, passes):
    passes.fault = lambda numbers, states: len(numbers) > 1 and corrupting({4})(numbers, states)
    assert len(run().files) == 10


def test_many_failures_in_a_row_stop_the_run(run, passes):
    passes.fault = corrupting(range(10))
    with pytest.raises(prep.PrepError, match="Stopped after 3 failures in a row"):
        run(max_failures=3, backend={"batch_tokens": 1})
    assert len(set(passes.taken())) <= 4


def test_rows_that_the_model_cannot_take_are_listed_and_count_as_failures(run):
    save_samples([ROWS[0], [], ROWS[2], [64], [-1], ROWS[5]])
    with pytest.raises(prep.PrepError, match="Stopped after 2 failures in a row"):
        run(max_failures=2)
    assert present() == [0, 2]
    with pytest.raises(prep.PrepError, match=r"row 1: it has no tokens\n  row 3: .* vocabulary of 64"):
        run()
    assert present() == [0, 2, 5]


def test_the_batch_size_stays_halved_after_memory_runs_out(run, passes):
    def fault(numbers, states):
        if len(numbers) > 2 or 9 in numbers:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    passes.fault = fault
    assert len(run(max_samples=9, backend={"batch_tokens": 90}).files) == 9
    assert [len(batch) for batch in passes.batches] == [4, 2, 2, 2, 2, 1]
    with pytest.raises(prep.PrepError, match=r"row 9: the model fails on it \(CUDA out of memory"):
        run()


def test_torchs_cache_is_emptied_when_another_library_finds_no_memory(run, passes, monkeypatch):
    emptied = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))

    def fault(numbers, states):
        if not emptied:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    passes.fault = fault
    assert len(run().files) == len(ROWS)


def test_the_trainer_is_not_sent_to_the_staging_folder(run, capsys):
    run(out=f"memory://{Path.cwd().name}/states", max_samples=1)
    assert "--hidden-states-path LOCAL_COPY_OF_OUT" in capsys.readouterr().out


def test_an_error_that_is_not_about_memory_leaves_the_batch_size(run, passes):
    def fault(numbers, states):
        if len(passes.batches) == 1:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    passes.fault = fault
    run(backend={"batch_tokens": 90})
    assert [len(batch) for batch in passes.batches] == [4, 2, 2, 4, 2]


def test_nothing_runs_after_the_last_block(run, monkeypatch):
    ran, load = [], transformers_backend.load_model

    def watched(*arguments):
        loaded = load(*arguments)
        assert not any(name.endswith("head") for name, _ in loaded.named_modules())
        loaded.norm.register_forward_hook(lambda _, __, output: ran.append(output.shape[1]))
        return loaded

    monkeypatch.setattr(transformers_backend, "load_model", watched)
    run()
    assert ran == [3, 3]  # the two probes


def test_the_rows_of_one_batch_are_written_at_once(run, monkeypatch):
    together, write = threading.Barrier(4, timeout=60), Payload.write
    monkeypatch.setattr(Payload, "write", lambda *arguments: (together.wait(), write(*arguments)))
    assert len(run(max_samples=8).files) == 8


def test_the_model_runs_a_few_batches_ahead_of_slow_writers_and_no_more(run, passes, monkeypatch):
    save_samples([[n + 1] * 20 for n in range(10)])
    ahead, too_far, write = threading.Event(), threading.Event(), Payload.write
    passes.fault = lambda *_: {4: ahead, 5: too_far}.get(len(passes.batches), threading.Event()).set()

    def slow(payload, *arguments):
        if payload.ids[0] == passes.batches[0][0] + 1:
            assert ahead.wait(60) and not too_far.wait(0.3)
        write(payload, *arguments)

    monkeypatch.setattr(Payload, "write", slow)
    assert len(run(backend={"batch_tokens": 20}).files) == 10


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_fp8_from_the_device_has_the_bits_of_fp8_from_the_host(run, dtype):
    run(max_samples=1, dtype=dtype)
    run(max_samples=1, dtype=dtype, fp8=True, out="fp8")
    host, device = Payload.open(path(0)).stored_as("F8_E4M3"), Payload.open(path(0, "fp8"))
    assert bytes(host.read(0, 20)) == bytes(device.read(0, 20))
    assert np.array_equal(host.scales, device.scales)


@pytest.mark.parametrize(("value", "named"), [(torch.nan, "1 NaN and 0"), (-torch.inf, "0 NaN and 1")])
def test_fp8_hides_no_value_that_is_not_finite(run, passes, value, named):
    passes.fault = lambda numbers, states: states[0, 0, 1, 0].fill_(value)
    with pytest.raises(prep.PrepError, match=rf"row 0: it holds {named} infinite values, in slots \[1\]"):
        run(max_samples=1, fp8=True)


def test_without_torch_it_says_what_to_install_and_can_still_adopt(run, monkeypatch):
    run(max_samples=2)
    forget()
    monkeypatch.setitem(sys.modules, "torch", None)
    assert run(max_samples=2).stats["adopted"] == 2
    with pytest.raises(prep.PrepError, match=r"(?s)needs torch.*prep\[torch\]"):
        run()


def test_a_dry_run_gives_the_disk_needed(run, capsys):
    run(dry_run=True)
    assert not OUT.exists()
    said = capsys.readouterr()
    kilobytes = float(re.search(r"need +([\d.]+) ?kB", said.out + said.err, re.I)[1])
    assert kilobytes * 1000 == pytest.approx(run().bytes, rel=0.05)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"layers": [9]}, "no layer 9"),
        ({"layers": [3, 1]}, "must ascend"),
        ({"model": None}, "Say which model"),
        ({"input": "absent"}, "is not a folder"),
        ({"input": "."}, "not a saved dataset"),
        ({"device": "abacus"}, "device=abacus cannot be used"),
    ],
)
def test_a_mistake_is_explained(run, keys, message):
    with pytest.raises(prep.PrepError, match=message):
        run(**keys)


def test_samples_that_are_cut_off_are_refused(run):
    os.truncate(data := Path("samples") / DATA, data.stat().st_size - 8)
    with pytest.raises(prep.PrepError, match="damaged or cut off"):
        run()


def test_a_model_that_lacks_weights_is_refused(run, model):
    shutil.copytree(model, "partial")
    weights = load_file(f"{model}/model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, "partial/model.safetensors", {"format": "pt"})
    with pytest.raises(prep.PrepError, match=r"lacks weights.*up_proj"):
        run(model="./partial")


def test_the_summary_gives_the_trainers_flags_and_warns_of_rows_without_states(run, capsys):
    run()
    said = capsys.readouterr()
    assert "train with" not in said.out and "warning" not in said.err
    for _ in range(2):
        run(layers=[1, 3, 8], fp8=True, out="other", max_samples=2)
        said = capsys.readouterr()
        flags = (
            f"--target-layer-ids 1 3 --hidden-states-backend fp8 --hidden-states-path {Path.cwd() / 'other'}"
        )
        assert flags in said.out and "Only 2 of the 10 samples" in said.err


@pytest.mark.parametrize("out", [OUT, "elsewhere"])
def test_inspect_counts_the_rows_that_an_interrupted_job_lacks(run, capsys, out):
    def missing():
        capsys.readouterr()
        prep.run("inspect", input=out, json=True)
        return json.loads(capsys.readouterr().out).get("missing_rows")

    run(out=out, max_samples=8, layout={"rank": 0, "world_size": 4})
    assert missing() == 6
    run(out=out, max_samples=8)
    assert missing() is None
    run(out=out, layout={"rank": 0, "world_size": 2})
    assert missing() == 2


def test_inspect_counts_missing_rows_by_the_samples_where_no_job_says_how_many(run, capsys):
    run(max_samples=3)
    forget()
    capsys.readouterr()
    prep.run("inspect", input=OUT, json=True)
    assert json.loads(capsys.readouterr().out)["missing_rows"] == 7
