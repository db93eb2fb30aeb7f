"""The command line: help, typed values, what a newcomer types, and whole jobs."""

import os
import resource
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

import prep
from prep.cli.jobs import jobs_of
from prep.cli.main import main
from prep.cli.overrides import quoted, rewrite
from prep.cli.presets import CONF, Presets
from prep.tasks import NAMES, find_task
from tests.corpora import expected, texts, write_jsonl, written


def request(*typed, config_dir=None):
    presets = Presets(config_dir)
    return jobs_of(rewrite(typed, presets), presets, sweep=False)[0].request


def test_the_quickstart_runs_and_then_does_nothing(cli):
    assert "gigatoken" in cli("experiment=quickstart").stdout
    assert "up to date" in cli("+experiment=quickstart", "+workers=1", "val_every=5").stdout


def test_help_lists_tasks_and_explains_keys(capsys):
    assert main([]) == main(["tokens=1", "--help", "task=tokenize"]) == 0
    shown = capsys.readouterr().out
    assert all(word in shown for word in [*NAMES, "Example:", "val_every=100", "dataset.column", "nanogpt"])
    assert all(find_task(name).about in shown for name in NAMES), "Copy `about` into conf/task/NAME.yaml."


@pytest.mark.parametrize(
    "typed", [["--help"], ["task=tokenize", "--cfg", "job"], ["task=tokenize", "tokns=1"]]
)
def test_help_and_mistakes_import_nothing_heavy(typed):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "prep", *typed], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "prep.cli.main" in imported
    assert not imported & {"mlflow", "torch", "datasets", "pyarrow", "numpy"}
    assert typed != ["--help"] or not imported & {"hydra", "prep.engine"}


@pytest.mark.parametrize(
    "typed, message",
    [
        ("task=tokenize tokns=1", "Did you mean tokens?"),
        ("task=tokenize +tokns=1", "Did you mean tokens?"),
        ("task=tokenize dataset.colum=a", "Did you mean dataset.column?"),
        ("task=tokenize column=a", "Did you mean dataset.column?"),
        ("task=tokenize budgt=all", "Did you mean budget?"),
        ("task=tokenise", "Did you mean tokenize?"),
        ("task=tokenize format=nanogtp", "Did you mean nanogpt?"),
        ("task=tokenize tokens=lots", "expected a count"),
        ("task=tokenize val_every=0", "at least 1"),
        ("task=tokenize layout.rank=1", "outside the world"),
        ("task=tokenize out=${nope}", "nope"),
        ("task=tokenize --tokens 5", "without dashes"),
        ("tokenize", "Expected key=value"),
        ("tokens=5", "Say which task"),
    ],
)
def test_a_mistake_gets_a_short_message(typed, message, capsys):
    assert main(typed.split()) == 2
    errors = capsys.readouterr().err
    assert message in errors and len(errors.splitlines()) <= 3


@pytest.mark.parametrize(
    "name", ["a b", "x=1", "é語", "1.10", "1234e56", "a[0].txt", "(a)", "it's", "#1", "a\\", "007"]
)
def test_a_value_needs_shell_quoting_only(name):
    dataset = request("task=tokenize", f"dataset.path={name}", f"dataset.column={name}").settings.dataset
    assert (dataset.path, dataset.column) == ((os.path.abspath(name),), name)


@given(st.text(st.sampled_from("a'\"\\ ,[]{}=:é\t")))
def test_hydra_reads_back_what_we_quote(text):
    from hydra.core.override_parser.overrides_parser import OverridesParser

    assert OverridesParser.create().parse_override(f"a={quoted(text)}").value() == text


@pytest.mark.parametrize("typed", ["dataset.path=[a,0.10]", "dataset.path=a,0.10", "dataset=['a', 0.10]"])
def test_lists_are_typed_in_several_ways(typed):
    assert request("task=tokenize", typed).settings.dataset.path == (
        os.path.abspath("a"),
        os.path.abspath("0.10"),
    )


def test_out_interpolates_and_its_default_follows_the_bytes():
    def out(*typed):
        return request("task=tokenize", "dataset=~/a", *typed).job.out

    assert out("tokens=10M", "out=data/fw_${tokens}") == Path("data/fw_10M").absolute()
    assert out("tokens=1e7") == out("tokens=10M", "workers=1", "val_every=100", "force=true") != out()


def test_a_config_dir_adds_presets(tmp_path):
    for name, text in {
        "dataset/mine": "path: corpus\ncolumn: body",
        "experiment/plain": "# @package _global_\ntask: tokenize\nval_every: 7",
    }.items():
        (tmp_path / "my conf" / name).parent.mkdir(parents=True)
        (tmp_path / "my conf" / f"{name}.yaml").write_text(text)
    settings = request("experiment=plain", "dataset=mine", config_dir=tmp_path / "my conf").settings
    assert (settings.dataset.column, settings.val_every) == ("body", 7)


@pytest.mark.parametrize("preset", sorted(p.relative_to(CONF).as_posix() for p in CONF.glob("*/*.yaml")))
def test_every_preset_composes_and_says_what_it_is_for(preset, capsys):
    group, option = preset.removesuffix(".yaml").split("/")
    assert (CONF / preset).read_text().removeprefix("# @package _global_\n").startswith("# ")
    task = next((name for name in NAMES if group in Presets().task_groups(name)), "tokenize")
    choices = [f"{group}={option}", *([] if group in ("task", "experiment") else [f"task={task}"])]
    assert main([*choices, "--cfg", "job"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["task"] in NAMES


def test_cfg_shows_every_key_and_no_password(capsys):
    main(["task=tokenize", "tracking.uri=http://me:hunter2@localhost", "--cfg", "job"])
    shown = capsys.readouterr().out
    assert yaml.safe_load(shown)["val_every"] == 100 and "hunter2" not in shown


def test_a_dry_run_writes_and_records_nothing(capsys):
    assert prep.run(experiment="quickstart", dry_run=True) == []
    assert os.listdir() == []
    assert "train.bin" in capsys.readouterr().out


def test_a_sweep_runs_every_job_and_fails_if_one_did(cli):
    write_jsonl("in é.jsonl", texts(100))
    errors = cli.fails("task=tokenize", "tokens=100,1B,1e3", "-m", "dataset=in é.jsonl", "out=o/${tokens}")
    assert "allow_short" in errors
    assert [written(f"o/{n}") for n in ("100", "1e3")] == [
        expected(texts(100), tokens=n) for n in (100, 1000)
    ]


def test_prep_run_works_inside_another_hydra_app(tmp_path):
    import hydra

    (tmp_path / "theirs.yaml").write_text("a: 1")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert prep.run(experiment="quickstart", tracking="none")[0].task == "tokenize"
        assert hydra.compose("theirs").a == 1


def test_a_refused_write_is_explained_and_resumed(cli):
    def small_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    write_jsonl("in.jsonl", rows := texts(3000, words=500))
    job = ["task=tokenize", "dataset=in.jsonl", "out=out"]
    assert "File too large" in cli.fails(*job, preexec_fn=small_files)
    cli(*job)
    assert written("out") == expected(rows)


@pytest.mark.slow
def test_every_job_is_a_run_with_a_true_status(cli):
    import mlflow

    cli("experiment=quickstart", "tracking=local")
    cli("experiment=quickstart", "tracking=local")
    cli.fails("experiment=quickstart", "tracking=local", "tokens=1B")
    write_jsonl("in.jsonl", texts(1000, words=600) * 40)
    with cli.start(
        "task=tokenize", "dataset=in.jsonl", "out=o", "engine=reference", "tracking=local"
    ) as process:
        while not list(Path().glob("o/.prep/*/*@*")):
            time.sleep(0.01)
        process.terminate()
        process.communicate()
    client = mlflow.MlflowClient(f"sqlite:///{Path('outputs/mlflow.db').absolute()}")
    runs = client.search_runs([client.get_experiment_by_name("prep").experiment_id], order_by=["start_time"])
    assert [run.info.status for run in runs] == ["FINISHED", "FINISHED", "FAILED", "KILLED"]
    assert [run.data.tags.get("prep.reused") for run in runs[:2]] == [None, "true"]
    built = runs[0]
    assert (built.data.params["val_every"], built.data.metrics["train.documents"]) == ("5", 13)
    assert built.inputs.dataset_inputs
    names = {each.path for each in client.list_artifacts(built.info.run_id)}
    assert names == {"config.yaml", "prep.log", "report.html", "tokens.prep.json"}


def test_bare_tokenize_is_the_fineweb_job_and_says_so(capsys):
    bare = request("task=tokenize")
    assert "fineweb_edu_3b" in capsys.readouterr().err
    assert (bare.settings.tokens, bare.settings.val_tokens) == (3 * 10**9, 5 * 10**6)
    assert (bare.settings.dataset.name, bare.job.out) == ("sample-10BT", Path("data/fineweb").absolute())
    assert request("task=tokenize", "budget=10m").settings.tokens == 10**7


def test_another_dataset_inherits_nothing_of_a_preset():
    other = request("task=tokenize", "dataset=./mine")
    assert (other.settings.tokens, other.settings.dataset.name, other.job.out.parent.name) == (
        None,
        None,
        "tokenize",
    )
    assert request("experiment=fineweb_edu_3b", "dataset.path=mine").settings.dataset.name is None


@pytest.mark.parametrize(
    "line, offered",
    [
        ("prep ta", ["task="]),
        ("prep task=s", ["samples ", "sft ", "shard ", "split ", "stats ", "sync "]),
        ("prep task=tokenize val_t", ["val_tokens="]),
        ("prep experiment=quickstart format=n", ["nanogpt ", "npy "]),
        ("prep task=mix shuffle=t", ["true "]),
        ("prep task=shard input=mod", ["models/"]),
    ],
)
def test_bash_completes(line, offered):
    Path("models").mkdir()
    script = (
        'eval "$(prep --completion)"; COMP_LINE=$0; COMP_POINT=${#0}; _prep; printf "%s\\n" "${COMPREPLY[@]}"'
    )
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "COMP_WORDBREAKS": " =",
    }
    assert (
        subprocess.run(
            ["bash", "-c", script, line], env=env, capture_output=True, text=True
        ).stdout.splitlines()
        == offered
    )


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("shard input=model.safetensors", "prep task=shard"),
        ("task=shard input=my model.safetensors", "If it belongs to input, quote"),
        ("task=gguf_extract input=a.gguf patterns=attn_q ffn_up", "commas between"),
        ("task=shard input = model.safetensors", "no spaces around"),
        ("task=shard file=model.safetensors", "Example: prep task=shard input="),
        ("tokenise dataset=x", "prep task=tokenize"),
        ("task=clean --dry-run dataset=x", "as in dry_run=true"),
        ("task=clean --dataset.path my/corpus", "as in dataset.path=VALUE"),
        ("task=clean input=my/corpus", "Did you mean dataset.path?"),
        ("task=clean dataset=x output_dir=y", "Did you mean out?"),
        ("task=clean dataset=x dedup=true", "dedup=true: expected one of"),
        ("task=sft dataset=x tokenizer=org/name", "Did you mean model?"),
        ("task=sft dataset=x format=trl", "has no key format. Did you mean trainer?"),
        ("task=convert model=org/name", "Did you mean input?"),
        ("task=clean_mix", "prep experiment=clean_mix"),
        ("experiment=clean", "prep task=clean"),
        ("experiment=clean_mix", "steps.clean.dataset=..."),
        ("experiment=clean_mix dataset=my/corpus", "steps.clean.dataset.path=..."),
        ("experiment=clean_mix tokens=1M", "steps.tokens.tokens=... or steps.mix.tokens=..."),
        ("experiment=clean_mix tokenizer=smollm2", "steps.NAME.tokenizer=..."),
    ],
)
def test_a_typing_mistake_gets_a_hint(typed, said, capsys):
    assert main(shlex.split(typed)) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("help", "Usage:"),
        ("help task=mix", "weights"),
        ("experiment=quickstart --help", "val_every"),
        ("help clean", "dedup"),
        ("clean --help", "dedup"),
        ("--help", "clean_mix"),
        ("experiment=clean_mix --help", "tokens  task=tokenize dataset.path=${steps.clean.out}"),
        ("--version", "prep 0."),
    ],
)
def test_other_ways_to_ask_are_answered(typed, said, capsys):
    assert main(typed.split()) == 0
    assert said in capsys.readouterr().out


@pytest.mark.parametrize(
    "words",
    ["--help", "task=inspect input=. json=true", "-m task=verify input=. json=true,false tracking=none"],
)
def test_printing_into_a_closed_pipe_is_no_error(words):
    assert main(["task=shard", f"input={_checkpoint()}", "out=out", "tracking=none"]) == 0
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "prep", *words.split()]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert ended.returncode == 0 and "error" not in ended.stderr.lower()


def _checkpoint():
    save_file({"poids_é": np.ones(2, np.float32)}, "a.safetensors")
    return "a.safetensors"


def test_a_terminal_that_lacks_a_character_gets_its_escape(cli):
    assert (
        "poids_\\xe9"
        in cli("task=inspect", f"input={_checkpoint()}", env={"PYTHONIOENCODING": "ascii"}).stdout
    )
