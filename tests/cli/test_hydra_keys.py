"""Each `hydra.*` key of Hydra's manual works, or is refused with the alternative."""

import logging
import os
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from tests.corpora import expected, written

JOB = "task=tokenize dataset=in.jsonl"
EXPERIMENT = "# @package _global_\ndefaults:\n  - override /task: tokenize\ndataset:\n  path: in.jsonl\n"

pytestmark = pytest.mark.usefixtures("rows")


def test_the_run_dir_takes_the_outputs_and_hydras_files(run, rows):
    run(f"{JOB} tokens=100 'hydra.run.dir=é ${{tokens}}' vars.password=hunter2")
    assert written("é 100") == expected(rows, tokens=100)
    saved = {path.name: path.read_text() for path in Path("é 100/.hydra").iterdir()}
    assert saved.keys() == {"config.yaml", "hydra.yaml", "overrides.yaml"}
    assert "tokens=100" in yaml.safe_load(saved["overrides.yaml"]) and "hunter2" not in str(saved)
    assert "no faults" in run("task=verify 'input=é 100'")


def test_out_wins_over_the_run_dir_and_without_either_no_folder_is_made_for_hydra(run):
    run(f"{JOB} out=a")
    assert sorted(os.listdir()) == ["a", "in.jsonl"] and not Path("a/.hydra").exists()
    run(f"{JOB} out=b hydra.run.dir=logs hydra.output_subdir=conf")
    assert os.listdir("logs") == ["conf"] and Path("b/train.bin").exists()
    run(f"{JOB} hydra.run.dir=c hydra.output_subdir=null")
    assert not Path("c/.hydra").exists()
    assert "wrote outputs/tokenize/" in run(f"{JOB} hydra.run.dir=.") and not Path(".hydra").exists()


def test_a_refused_job_and_a_dry_run_leave_the_saved_config_alone(run):
    run(f"{JOB} tokens=100 hydra.run.dir=o")
    run(f"{JOB} tokens=200 hydra.run.dir=o", status=1)
    assert yaml.safe_load(Path("o/.hydra/config.yaml").read_text())["tokens"] == 100
    run(f"{JOB} hydra.run.dir=dry hydra/job_logging=default dry_run=true")
    assert not Path("dry").exists()


@pytest.mark.parametrize(
    "keys, folders",
    [
        ("", ["0", "1"]),
        ("'hydra.sweep.subdir=n${hydra.job.num}_${tokens}'", ["n0_100", "n1_1k"]),
        (
            "'hydra.sweep.subdir=${hydra.job.override_dirname}' hydra.job.config.override_dirname.kv_sep=- "
            "hydra.job.config.override_dirname.exclude_keys=[task,dataset.path,tracking]",
            ["tokens-100", "tokens-1k"],
        ),
    ],
)
def test_the_sweep_dir_has_a_folder_for_each_job(run, rows, keys, folders):
    run(f"-m {JOB} tokens=100,1k hydra.sweep.dir=s {keys}")
    assert sorted(os.listdir("s")) == sorted([*folders, "multirun.yaml"])
    assert [written(f"s/{name}") for name in folders] == [expected(rows, tokens=n) for n in (100, 1000)]


def test_under_submitit_the_sweep_dir_alone_moves_only_the_logs(run):
    run(f"{JOB} tokens=100")
    run(f"{JOB} tokens=100 hydra/launcher=submitit_local hydra.sweep.dir=logs")
    assert "reused" in run.out and list(Path("logs").glob("*/.submitit/*/*.out"))


def test_an_experiment_can_be_a_sweep_and_then_typed_commas_sweep_too(run, write):
    sweep = "out: t${hydra:job.num}_${tokens}_${format}\nhydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n"
    write("my/experiment/ladder.yaml", f"{EXPERIMENT}{sweep}      tokens: range(1k,3k,1k)\n")
    run("--config-dir my experiment=ladder format=nanogpt,llmc")
    assert sorted(map(str, Path().glob("t?_*"))) == [
        "t0_1k_nanogpt",
        "t1_1k_llmc",
        "t2_2k_nanogpt",
        "t3_2k_llmc",
    ]
    run("--config-dir my experiment=ladder tokens=100")
    assert Path("t0_100_nanogpt").exists()
    run("--config-dir my experiment=ladder --run tokens=200")
    assert "used only with -m" in run.err and Path("t0_200_nanogpt").exists()


def test_each_swept_experiment_has_its_own_params(run, write):
    for name, tokens in ("a", "100,200"), ("b", "300"):
        params = f"out: {name}_${{tokens}}\nhydra:\n  sweeper:\n    params:\n      tokens: {tokens}\n"
        write(f"my/experiment/{name}.yaml", EXPERIMENT + params)
    run("--config-dir my -m experiment=a,b")
    assert sorted(map(str, Path().glob("?_*"))) == ["a_100", "a_200", "b_300"]


def test_a_launcher_in_an_experiment_is_used_in_batches(run, write, monkeypatch):
    from prep.cli.launch import Launcher

    text = EXPERIMENT.replace("dataset:", "  - override /hydra/launcher: joblib\ndataset:")
    write("my/experiment/far.yaml", text)
    counts = []
    monkeypatch.setattr(Launcher, "launch", lambda self, batch, count: counts.append(count) or "")
    run("--config-dir my experiment=far", status=1)
    run("--config-dir my -m experiment=far tokens=1,2,3 hydra.sweeper.max_batch_size=2", status=1)
    assert counts == [1, 2, 1]


@pytest.mark.parametrize(
    "interpolation, value",
    [
        ("${hydra:job.name}", "mine"),
        ("${hydra.job.name}", "mine"),
        ("${hydra:job.num}_${hydra:job.id}", "0_0"),
        ("${hydra:runtime.choices.tokenizer}", "gpt2"),
        ("${hydra:job.config_name}", "config"),
        ("${hydra:runtime.cwd}/x", "x"),
        ("${hydra:runtime.output_dir}/x", "d/x"),
        ("${oc.env:FROM_ENV_SET}", "a,b"),
        ("${oc.select:vars.none,fallback}", "fallback"),
        ("${python_version:major}", "3"),
        ("l_${vars.list}", "l_0.70_a_b"),
        ("${vars.list}", "0.70_a_b"),
        (r"\${text}", "${text}"),
    ],
)
def test_resolvers_in_out(run, interpolation, value):
    keys = "hydra.job.name=mine hydra.run.dir=d hydra.job.env_set.FROM_ENV_SET=a,b vars.list=[0.70,a/b]"
    run(f"{JOB} tokens=100 {keys} 'out={interpolation}'")
    assert Path(value, "train.bin").exists() and "FROM_ENV_SET" not in os.environ


def test_all_jobs_of_a_sweep_have_one_time(run):
    run(f"-m {JOB} tokens=100,200 'out=o/${{now:%f}}/${{tokens}}'")
    assert len(os.listdir("o")) == 1


def test_job_logging_takes_the_log_and_is_undone(run):
    before = logging.root.handlers[:], logging.root.level
    short = f"{JOB} tokens=1B allow_short=true"
    run(f"{short} hydra.run.dir=o hydra.job.name=mine hydra/job_logging=default")
    assert "[WARNING]" in Path("o/mine.log").read_text() and "warning" not in run.err
    run(f"{short} hydra/job_logging=disabled")
    assert "warning" not in run.err.lower() + run.out.lower()
    run(short)
    assert "warning:" in run.err and (logging.root.handlers, logging.root.level) == before


def test_an_experiment_chooses_hydras_presets(run, write):
    text = EXPERIMENT.replace("dataset:", "  - override /hydra/job_logging: stdout\ndataset:")
    write("my/experiment/e.yaml", text)
    assert "val is short" in run("--config-dir my experiment=e") and not run.err


def test_a_mistake_in_a_preset_names_the_preset_and_the_key(run, write):
    write("my/experiment/e.yaml", f"{EXPERIMENT}hydra: {{job: {{nmae: a}}}}")
    said = run.refuses("--config-dir my experiment=e")
    assert "experiment/e" in said and "hydra.job.nmae" in said and "object_type" not in said


def test_a_caller_keeps_omegaconfs_own_resolver_for_variables(run):
    run(f"{JOB} dry_run=true")
    with pytest.raises(Exception, match="Environment variable 'NOT_SET_ANYWHERE' not found"):
        _ = OmegaConf.create({"a": "${oc.env:NOT_SET_ANYWHERE}"}).a


def test_a_mandatory_value_must_be_given(run, write):
    write("my/experiment/e.yaml", f"{EXPERIMENT}  column: ???\ntokens: ???\n")
    assert "dataset.column is marked ???" in run.refuses("--config-dir my experiment=e tokens=5")
    assert "tokens is marked ???" in run.refuses("--config-dir my experiment=e dataset.column=text")
    run("--config-dir my experiment=e tokens=5 dataset.column=text")


def test_a_search_path_plugin_of_hydra_adds_presets(write, cli):
    write("lab/budget/tiny.yaml", "# @package _global_\ntokens: 7\n")
    write(
        "hydra_plugins/lab_paths.py",
        "from hydra.plugins.search_path_plugin import SearchPathPlugin\n"
        "class Lab(SearchPathPlugin):\n"
        "    def manipulate_search_path(self, search_path): search_path.append('lab', 'file://lab')\n",
    )
    assert cli(*JOB.split(), "budget=tiny", "--cfg", "job", "-p", "tokens").stdout == "7\n"


def test_verbose_prints_the_config_without_secrets(run):
    run(f"{JOB} hydra.verbose=true vars.api_key=hunter2")
    assert "val_every: 100" in run.err and "hunter2" not in run.err
    run(JOB)
    assert "val_every" not in run.err


@pytest.mark.parametrize("entry", ["file://lab/conf", "pkg://lab.conf", "pkg://lab/conf"])
def test_the_search_path_adds_presets(run, write, monkeypatch, entry):
    write("lab/__init__.py", "")
    write("lab/conf/budget/tiny.yaml", "# @package _global_\ntokens: 7\n")
    monkeypatch.syspath_prepend(Path.cwd())
    assert run(f"{JOB} hydra.searchpath=[{entry}] budget=tiny --cfg job -p tokens") == "7\n"


@pytest.mark.parametrize(
    "keys, hint",
    [
        ("hydra.job.chdir=true", "out=DIR"),
        ("+hydra.callbacks.mine._target_=lab.Callback", "prep.run()"),
        ("hydra.help.app_name=x", "task=NAME --help"),
        ("hydra.help.app_name=x --help", "task=NAME --help"),
        ("hydra.sweeper._target_=hydra_plugins.optuna.OptunaSweeper", "-m tokens=10M,100M"),
        ("hydra.launcher.n_jobs=2", "hydra/launcher=joblib"),
        ("+hydra.launcher.n_jobs=2", "hydra/launcher=joblib"),
        ("hydra.launcher=joblib", "hydra/launcher=joblib"),
        ("hydra/launcher=ray", "joblib"),
        ("hydra.sweep.dir=s", "hydra.run.dir or out="),
        ("-m tokens=1,2 hydra.run.dir=r", "hydra.sweep.dir or out="),
        ("hydra.sweeper.params.tokens=1,2", "-m"),
        ("hydra.job.num=3", "set by Hydra"),
        ("hydra.run.dri=x", "no key hydra.run.dri"),
        ("+hydra.job.chdri=true", "Did you mean chdir?"),
        ("~hydra.job", "does not support deletion"),
        ("hydra.job.env_copy=[NOT_SET_ANYWHERE]", "$NOT_SET_ANYWHERE, which is not set"),
        ("hydra.searchpath=[file://nowhere]", "file://FOLDER"),
        ("'out=${oc.env:NOT_SET_ANYWHERE}'", "out is read from $NOT_SET_ANYWHERE"),
        ("hydra/sweeper=optuna", "-m tokens=10M,100M"),
        ("'out=${hydra:job.nmu}'", "no value job.nmu"),
        ("'out=${hydra:job.id}' hydra/launcher=submitit_local", "${hydra:job.num}"),
        ("'out=o_${dataset}'", "Name one of its keys"),
        ("-m hydra/launcher=joblib hydra.launcher.n_jobs=1,2", "cannot be swept"),
        ("-m tokens=1,2 hydra/launcher=joblib 'hydra.launcher.n_jobs=${tokens}'", "one launcher"),
        ("-m layout.world_size=2 'hydra.job.env_set.A=${layout.rank}'", "share hydra.job.env_set"),
        ("hydra/job_logging=stdout hydra.job_logging.root.level=LOUD", "LOUD"),
    ],
)
def test_what_cannot_work_is_refused_with_the_alternative(run, keys, hint):
    assert hint in run.refuses(f"{JOB} {keys}")
    assert os.listdir() == ["in.jsonl"]
