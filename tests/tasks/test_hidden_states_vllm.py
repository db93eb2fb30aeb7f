"""The vLLM back end, against the stand-in in tests/vllm_server.py."""

import json
import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

import prep
from prep.inference.server import BackendSettings, server_command
from prep.inference.vllm_backend import call_api
from prep.stores.retry import Transient
from tests.inspection.made import faults
from tests.servers import FileServer
from tests.vllm_server import VllmServer, printed_command

ROWS = [list(range(row + 1, 2 * row + 5)) for row in range(12)]
OUT = Path("out")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=3, num_attention_heads=2
    )
    LlamaForCausalLM(config).save_pretrained(folder / "tiny-llama")
    Dataset.from_dict({"input_ids": ROWS}).save_to_disk(folder / "samples")
    return folder


def command(made, **keys):
    usual = {"input": made / "samples", "model": made / "tiny-llama", "layers": [0, 2], "dtype": "float32"}
    return printed_command(**usual | keys)


@pytest.fixture
def server(made, tmp_path):
    with VllmServer(made / "tiny-llama", [], tmp_path / "staging") as started:
        started.start_as(command(made))
        yield started


@pytest.fixture
def run(made, server):
    def run(backend=None, **keys):
        backend = {"name": "vllm", "url": server.url, "pause": 0.01, "timeout": 20, **(backend or {})}
        keys = {"input": made / "samples", "model": made / "tiny-llama", "out": OUT, "layers": [0, 2], **keys}
        return prep.run("hidden_states", backend=backend, dtype="float32", tracking="none", **keys)

    return run


def assert_right(server, rows=range(12)):
    assert {path.name for path in OUT.glob("hs_*")} == {f"hs_{row}.safetensors" for row in rows}
    for row in rows:
        tensors = load_file(OUT / f"hs_{row}.safetensors")
        assert tensors["token_ids"].tolist() == ROWS[row]
        torch.testing.assert_close(tensors["hidden_states"], server.states(ROWS[row]))
    assert not list(server.root.iterdir())


def test_both_back_ends_give_the_same_states(run, server):
    run({"name": "transformers"}, device="cpu")
    assert_right(server)
    assert not server.prompts


def test_files_are_read_only_once_their_lock_is_free(run, server):
    server.write_pause = 0.15
    run({"retries": 0}, max_samples=3)
    assert_right(server, range(3))


@pytest.mark.parametrize("concurrency", [1, 3])
def test_requests_and_staged_files_are_bounded(run, server, concurrency):
    server.think = 0.1 if concurrency > 1 else 0
    run({"concurrency": concurrency})
    assert server.most_busy == concurrency
    assert server.most_staged <= concurrency


FAULTS = {
    "fewer rows": "length",
    "missing slot": "slots",
    "zeros": "zero",
    "nan": "NaN",
    "another sample": "position 0",
    "other prompt": "other token ids",
    "cut off": "row 1",
    "no connector": "lacks the connector",
    "reset": "ConnectionError",
    500: "500: the engine is dead",
    "disk full": "never appeared",
    "stuck": "still locked",
    "hang": "Timeout",
}


@pytest.mark.parametrize(("fault", "cause"), FAULTS.items())
def test_a_row_that_fails_is_listed_and_the_others_go_on(run, server, fault, cause):
    server.plan = lambda ids: fault if ids == ROWS[1] else None
    slow = fault in ("disk full", "stuck", "hang")
    with pytest.raises(prep.PrepError, match=cause):
        run({"retries": 0, "timeout": 1 if slow else 20}, max_samples=3)
    assert_right(server, [0, 2])
    assert not list(OUT.glob("*.prep.json"))


def test_temporary_failures_are_retried(run, server):
    planned = [500, "nan", "cut off"]
    server.plan = lambda ids: planned.pop() if planned and ids == ROWS[5] else None
    run()
    assert server.prompts.count(ROWS[5]) == 4
    assert_right(server)


def test_a_busy_servers_retry_after_sets_the_pause():
    class Busy(FileServer):
        def answer(self, handler, request):
            handler.reply(429, headers={"Retry-After": "7"})

    with Busy(".") as busy, pytest.raises(Transient) as failure:
        call_api(BackendSettings(url=busy.url), "models")
    assert failure.value.pause == 7


def test_a_late_file_is_waited_for(run, server):
    server.plan = lambda ids: "late"
    run({"retries": 0})
    assert_right(server)


def test_a_file_that_comes_after_its_row_gave_up_is_removed(run, server):
    planned = ["overdue"]
    server.plan = lambda ids: planned.pop() if planned else None
    run({"timeout": 1, "pause": 0.3}, max_samples=1)
    assert_right(server, [0])


def test_failures_in_a_row_stop_the_run(run, server):
    server.plan, server.think = lambda ids: "zeros", 0.05
    with pytest.raises(prep.PrepError, match="3 failures in a row"):
        run({"concurrency": 2, "retries": 1}, max_failures=3)
    assert ROWS[-1] not in server.prompts
    assert_right(server, [])


@pytest.mark.parametrize("name", ["notes.txt", "model.safetensors", "out/hs_0.safetensors"])
def test_a_file_that_was_not_staged_is_never_deleted(run, server, name):
    run(max_samples=1)
    if not (path := Path(name).absolute()).exists():
        save_file({"weight": torch.ones(2)}, path)
    server.plan = lambda ids: path
    with pytest.raises(prep.PrepError, match="row 1"):
        run({"retries": 0}, max_samples=2)
    assert path.exists()


@pytest.mark.parametrize("name", ["org/Tiny-Llama", "/hub/models--org--tiny-llama/snapshots/abc"])
def test_the_server_may_know_the_model_by_another_path(run, server, name):
    server.loaded = name
    run({"url": f"{server.url.removeprefix('http://')}/v1/"}, max_samples=1)
    assert_right(server, [0])


@pytest.mark.parametrize("name", ["org/other", "/models/tiny-llama/draft"])
def test_a_server_of_another_model_is_refused_with_the_right_command(run, server, name):
    server.name = server.loaded = name
    with pytest.raises(prep.PrepError, match=r"(?s)The server runs.*vllm serve.*\[0, 2, 3\]"):
        run({"layers": [0, 2]})


def by_hand(server, layers, fingerprint=None):
    """Restart the server without prep's command."""
    server.name, server.layers, server.fingerprint = server.loaded, layers, fingerprint


def times():
    return {path.name: path.stat().st_mtime_ns for path in OUT.glob("hs_*")}


def test_a_server_that_was_started_by_hand_is_refused_until_its_layers_are_given(run, server):
    by_hand(server, [0, 2, 3])
    with pytest.raises(prep.PrepError, match=r"(?s)layers are unknown.*vllm serve.*backend\.layers=0,2,3"):
        run()
    with pytest.raises(prep.PrepError, match=r"has the layers \[0, 1\], but the job needs \[0, 2, 3\]"):
        run({"layers": [0, 1]})
    assert not server.prompts
    run({"layers": [0, 2, 3]})
    assert_right(server)


@pytest.mark.parametrize("change", ["layers", "dtype", "model"])
def test_a_server_that_was_started_for_another_job_is_refused_whoever_vouches(made, run, server, change):
    namesake = shutil.copytree(made / "tiny-llama", Path("tuned/tiny-llama"), copy_function=shutil.copy)
    other = {"layers": [0, 1], "dtype": "bfloat16", "model": namesake.absolute()}
    server.start_as(command(made, **{change: other[change]}))
    with pytest.raises(prep.PrepError, match="started for another model, version, dtype or layers"):
        run({"layers": [0, 2]})
    assert not server.prompts


@pytest.mark.parametrize("loaded", ["org/tiny-llama-FP8", "quantised/tiny-llama"])
def test_the_right_name_on_other_weights_needs_the_users_word(run, server, loaded):
    Path("quantised/tiny-llama").mkdir(parents=True)
    server.loaded = os.path.abspath(loaded) if os.path.exists(loaded) else loaded
    with pytest.raises(prep.PrepError, match=rf"(?s)it loaded \S*{loaded}.*backend\.layers"):
        run()
    run({"layers": [0, 2]}, max_samples=1)
    assert_right(server, [0])


def test_states_of_a_narrower_type_are_refused(run, server):
    server.dtype = torch.bfloat16
    with pytest.raises(prep.PrepError, match="as BF16, and dtype needs F32"):
        run({"concurrency": 1})
    assert not times()


@pytest.mark.parametrize(("restart", "message"), [("name", "no longer has"), ("flags", "do not agree")])
def test_a_server_that_comes_back_with_other_layers_adds_no_file(made, run, server, restart, message):
    other = command(made, layers=[0, 1])

    def plan(ids):
        if ids == ROWS[4] and server.layers == [0, 2, 3]:
            server.start_as(other) if restart == "name" else None
            server.layers, server.fingerprint = [0, 1, 3], "vllm-other"
            return "reset"
        return None

    server.plan = plan
    with pytest.raises(prep.PrepError, match=message):
        run({"concurrency": 1, "retries": 1})
    server.layers = [0, 2, 3]
    assert_right(server, range(4))


def test_a_server_that_comes_back_with_harmless_flags_is_checked_and_the_job_goes_on(run, server):
    def plan(ids):
        server.fingerprint = "vllm-tp2" if ids == ROWS[4] else server.fingerprint

    server.plan, server.fingerprint = plan, "vllm-tp1"
    [made] = run({"concurrency": 1})
    assert_right(server)
    assert server.prompts.count(ROWS[0]) == 2
    assert [source.split()[-1] for source in made.stats["sources"]] == ["vllm-tp1", "vllm-tp2"]


@pytest.mark.parametrize("fingerprints", [(None, None), ("vllm-a", "vllm-b")])
@pytest.mark.parametrize("first", [{"max_samples": 6}, {"layout": {"rank": 0, "world_size": 2}}])
def test_a_job_is_not_resumed_from_a_server_with_other_layers(run, server, first, fingerprints):
    by_hand(server, [0, 2, 3], fingerprints[0])
    run({"layers": [0, 2]}, **first)
    before = times()
    by_hand(server, [0, 1, 3], fingerprints[1])
    with pytest.raises(prep.PrepError, match="do not agree"):
        run({"layers": [0, 2]}, force=True)
    assert times() == before
    server.layers = [0, 2, 3]
    run({"layers": [0, 2]})
    assert_right(server)


def write_as_upstream(server, layers_of):
    OUT.mkdir()
    for row, ids in enumerate(ROWS):
        server.layers = layers_of(row)
        save_file(
            {"token_ids": torch.tensor(ids), "hidden_states": server.states(ids)},
            OUT / f"hs_{row}.safetensors",
        )
    server.layers = [0, 2, 3]


def test_upstreams_files_are_not_confirmed_by_the_unknown_server_that_made_them(run, server):
    write_as_upstream(server, lambda row: [0, 2, 3])
    by_hand(server, [0, 2, 3])
    before = times()
    with pytest.raises(prep.PrepError, match=r"(?s)layers are unknown.*trust_files=true"):
        run()
    assert run(trust_files=True)[0].stats["adopted"] == len(ROWS)
    assert times() == before and not server.prompts


def test_one_wrong_file_after_a_pause_is_found(run, server):
    write_as_upstream(server, lambda row: [0, 1, 3] if row == 2 else [0, 2, 3])
    for row in range(len(ROWS)):
        os.utime(OUT / f"hs_{row}.safetensors", (0, row + 600 * (row >= 2)))
    with pytest.raises(prep.PrepError, match="row 2, computed again, differs"):
        run()


def test_upstreams_files_past_max_samples_are_compared_too(run, server):
    write_as_upstream(server, lambda row: [0, 1, 3])
    (OUT / "hs_0.safetensors").unlink()
    with pytest.raises(prep.PrepError, match="computed again, differs"):
        run(max_samples=1)


@pytest.fixture
def old(made, server, second_release):
    """Make states with the second release, from a server with these layers."""

    def make(layers, *more):
        name, keys = server.name, f"input={made}/samples model={made}/tiny-llama layers=[0,2] dtype=float32"
        by_hand(server, layers)
        second_release(
            "task=hidden_states", *keys.split(), "backend=vllm", f"backend.url={server.url}", *more
        )
        server.name, server.layers, server.prompts = name, [0, 2, 3], []

    return make


@pytest.mark.slow
@pytest.mark.parametrize("vouch", [False, True])
def test_old_states_from_a_server_are_reported_and_kept_once_confirmed(old, run, server, vouch):
    old([0, 2, 3], "out=out")
    before = times()
    assert "layers of its vLLM server" in "".join(faults("out"))
    with pytest.raises(prep.PrepError, match=r"(?s)No vLLM server.*trust_files=true"):
        run({"url": f"{server.url}/absent"})
    run(trust_files=vouch)
    assert times() == before and faults("out") == []
    assert bool(server.prompts) != vouch


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [(), ("layout.world_size=2", "layout.rank=0")], ids=["finished", "unfinished"]
)
def test_old_states_of_other_layers_are_kept_until_force(old, run, server, more):
    old([0, 1, 3], "out=out", *more)
    before = times()
    with pytest.raises(prep.PrepError, match=r"(?s)differs from its file.*force=true"):
        run()
    assert times() == before
    run(force=True)
    assert_right(server)
    assert faults("out") == []


@pytest.mark.slow
@pytest.mark.parametrize("url", [False, True])
@pytest.mark.parametrize("layers", [[0, 2, 3], [0, 1, 3]])
def test_ranks_keep_or_replace_old_states_also_in_a_store(old, run, server, url, layers):
    out = OUT.absolute().as_uri() if url else OUT
    old(layers, f"out={out}")
    before = times()
    for rank in range(2):
        made = run(out=out, force=True, layout={"rank": rank, "world_size": 2})
    assert made[0].revision > 2 and (times() == before) == (layers == server.layers)
    assert_right(server)


def test_secrets_reach_the_server_and_nothing_else(run, server, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    server.key = "sesame"
    with pytest.raises(prep.PrepError, match=r"backend\.api_key") as refusal:
        run({"url": server.url.replace("://", "://me:sesame@")})
    run({"api_key": "sesame"}, max_samples=1)
    assert "sesame" not in f"{refusal.value}{caplog.text}{next(OUT.glob('*.prep.json')).read_text()}"


def test_sigterm_does_not_wait_for_the_server(made, server, run, cli):
    server.plan = lambda ids: {ROWS[2][0]: "hang", ROWS[3][0]: "stuck", ROWS[4][0]: 500}.get(ids[0])
    keys = [
        f"input={made / 'samples'}",
        f"model={made / 'tiny-llama'}",
        "layers=[0,2]",
        "dtype=float32",
        "out=out",
    ]
    with cli.start(
        "task=hidden_states", "backend=vllm", f"backend.url={server.url}", "backend.pause=50", *keys
    ) as process:
        try:
            deadline = time.monotonic() + 60
            while len(list(OUT.glob("hs_*"))) < 9 and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)
            process.send_signal(signal.SIGTERM)
            _, stderr = process.communicate(timeout=8)
        finally:
            process.kill()
    assert process.returncode == 143, stderr
    server.plan, server.prompts = lambda ids: None, []
    run()
    assert sorted(server.prompts) == ROWS[2:5]
    assert_right(server)


def test_the_server_command_survives_a_shell():
    words = shlex.split(server_command("my models/it's", (2, 15, 30), "bfloat16", 99, Path("/fast disk")))
    flags = dict(zip(words[3::2], words[4::2], strict=True))
    assert words[:3] == ["vllm", "serve", "my models/it's"]
    assert flags["--max-model-len"] == "100"
    draft = json.loads(flags["--speculative_config"])["draft_model_config"]
    assert draft == {"hf_config": {"eagle_aux_hidden_state_layer_ids": [2, 15, 30]}}
    extra = json.loads(flags["--kv_transfer_config"])["kv_connector_extra_config"]
    assert extra == {"shared_storage_path": "/fast disk"}


def test_the_command_fits_the_models_positions_and_passes_on_remote_code(made, run, capsys):
    config = json.loads((shutil.copytree(made / "tiny-llama", Path("short")) / "config.json").read_text())
    Path("short/config.json").write_text(json.dumps(config | {"max_position_embeddings": 15}))
    run(model="./short", dry_run=True, trust_remote_code=True)
    said = capsys.readouterr()
    assert "--max-model-len 15 " in said.out and "--trust-remote-code" in said.out
    assert "--target-layer-ids 0 2 " in said.out
    assert "1 rows fill all" in said.err and "max_length=14" in said.err


def test_a_row_that_is_too_long_for_the_server_is_not_sent(run, server):
    server.max_model_len = 15
    with pytest.raises(prep.PrepError, match=r"row 11: it has 15 tokens.*max-model-len of 15"):
        run()
    assert_right(server, range(11))
    assert ROWS[11] not in server.prompts


def test_a_file_that_may_not_be_read_is_explained_at_once(made, server):
    server.plan = lambda ids: "unreadable"
    # Root reads any file, unless the process gives that up.
    ordinary = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.getuid() == 0 else []
    keys = [
        f"input={made / 'samples'}",
        f"model={made / 'tiny-llama'}",
        "layers=[0,2]",
        "dtype=float32",
        "out=out",
        "max_samples=1",
    ]
    words = [
        "-m",
        "prep",
        "task=hidden_states",
        "backend=vllm",
        f"backend.url={server.url}",
        "tracking=none",
    ]
    done = subprocess.run([*ordinary, sys.executable, *words, *keys], capture_output=True, text=True)
    assert done.returncode == 1 and "Start the server as the user who runs prep" in done.stderr
    assert len(server.prompts) == 1 and not list(server.root.iterdir())


def test_keys_of_the_other_back_end_give_a_warning(run, capsys):
    run({"batch_tokens": 9}, device="cpu", dry_run=True)
    said = capsys.readouterr().err
    assert "device has no effect" in said and "batch_tokens has no effect" in said and "url" not in said
    run({"name": "transformers"}, device="cpu", dry_run=True)
    said = capsys.readouterr().err
    assert "backend.url has no effect with backend=transformers" in said and "device" not in said
