"""Hydra's flags, its override grammar, and config files of the user's own."""

import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import prep
from prep.cli.jobs import jobs_of
from prep.cli.main import main
from prep.cli.overrides import expand_ranges, rewrite
from prep.cli.presets import CONF, Presets
from prep.core.quantities import parse_count, parse_size
from prep.core.settings import table_of, text
from tests.corpora import expected, texts, write_jsonl, written

JOB = "task=tokenize dataset=in.jsonl"


@pytest.fixture
def config(run):
    return lambda line: yaml.safe_load(run(f"{line} --cfg job --resolve"))


def names(line):
    return [job.name for job in jobs_of(rewrite(line.split(), Presets(), sweep=True), Presets(), True)]


@pytest.mark.parametrize(
    "flags, shown",
    [
        ("--info defaults", "tokenizer/gpt2"),
        ("--info defaults-tree", "task: tokenize"),
        ("--info searchpath", str(CONF)),
        ("--info plugins", "JoblibLauncher"),
        ("--info config", "val_every: 100"),
        ("--info", "Defaults List"),
        ("--cfg job --package tokenizer", "# @package tokenizer\nname: gpt2"),
        ("--cfg hydra -p hydra.job.name", "prep"),
        ("--cfg hydra", "dataset.path=in.jsonl"),
        ("--cfg all --resolve hydra.run.dir=here", "/here"),
        ("--hydra-help", "--multirun"),
        ("--hydra-help", "hydra/launcher: basic, joblib"),
    ],
)
def test_flags_show_the_config_without_secrets_and_write_nothing(run, flags, shown):
    assert shown in run(f"{flags} {JOB} vars.token=hunter2 tracking.uri=http://me:hunter2@localhost")
    assert "hunter2" not in run.out and not list(Path().iterdir())


def test_hydras_completion_flag_prints_the_same_script(capsys):
    from prep.cli.main import main

    assert main(["-sc", "install=bash"]) == main(["--completion"]) == 0
    assert capsys.readouterr().out.count("complete -o nospace -F _prep prep") == 2


@pytest.mark.parametrize(
    "typed, hint",
    [
        ("--resolve", "go with --cfg"),
        ("--cfg job -p tokenzier", "Did you mean tokenizer?"),
        ("--info everything", "defaults-tree"),
        ("--experimental-rerun config.pickle", "--config-name"),
        ("-sc install=fish", "bash and zsh"),
        ("--run -m", "does not go with -m"),
        ("-m tokens=1,2 --cfg job", "dry_run=true"),
        ("--config-path .", "--config-dir"),
        ("tokens=range(1,3)", "needs -m"),
        ("-m tokens=range(10k,30k)", "Check its step"),
        ("-m tokens=range(1k,lots,1k)", "expected a count"),
        ("-m tokens=range(1,3,0)", "tokens"),
        ("-m tokens=range(3,1)", "has no values"),
        ("-m tokens=range(a,b)", "Cannot evaluate"),
        ("-m tokens=interval(1,3)", "not an interval"),
        ("-m tokens=glob(*)", "not a group"),
        ("-m tokens=range(1000) val_every=range(1000)", "at most 10,000"),
        ("~tokens", "tokens=null"),
    ],
)
def test_what_cannot_work_is_refused_with_the_alternative(run, typed, hint):
    assert hint in run.refuses(f"{JOB} {typed}")
    assert "TypeError" not in run.err


def test_the_full_error_is_shown_on_request(run, monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    assert "Traceback" in run.refuses(f"{JOB} 'out=${{nope}}'")


@pytest.mark.parametrize(
    "sweep, values",
    [
        ("tokens=range(10k,30k,10k)", "10k 20k"),
        ("tokens=range(500M,2B,500M)", "500M 1B 1500M"),
        ("tokens=range(start=3k,stop=0,step=-1k)", "3k 2k 1k"),
        ("tokens=range(1,4)", "1 2 3"),
        ("tokens=sort(3,1,2)", "1 2 3"),
        ("tokens=int(1.5,2.5)", "1 2"),
        ("tokens=tag(mine,choice(1,2))", "1 2"),
        ("name=choice(1.10,é)", "1.10 é"),
        ("format=glob([n*,o*],exclude=npy)", "nanogpt olmo"),
        ("format=glob([m*,l*])", "llmc megatron"),
        ("tokenizer=choice(gpt2,qwen3)", "gpt2 qwen3"),
    ],
)
def test_sweep_functions(sweep, values):
    found = " ".join(name.partition("=")[2] for name in names(f"{JOB} {sweep}"))
    assert found == values


@given(
    st.integers(1, 50),
    st.integers(1, 50),
    st.integers(1, 9),
    st.sampled_from([("k", "M", parse_count), ("MB", "GB", parse_size), ("KiB", "MiB", parse_size)]),
)
def test_a_range_with_units_has_the_values_of_the_plain_range(start, length, step, units):
    small, large, parse = units
    ends = f"{start * 100}{small}", f"{start + length}{large}", f"{step * 100}{small}"
    values = expand_ranges(f"range({','.join(ends)})").removeprefix("choice(").removesuffix(")").split(",")
    assert list(map(parse, values)) == list(range(*map(parse, ends)))


def test_commas_in_a_list_key_are_not_swept_silently(run, capsys):
    assert "'weights=[0.7,0.3]'" in run.refuses("-m task=mix inputs=[a,b] weights=0.7,0.3")
    assert "steps.blend.weights=[" in run.refuses("-m experiment=weighted_mix steps.blend.weights=0.7,0.3")
    assert len(names("task=mix inputs=[a,b] weights=[0.7,0.3],[1,1]")) == 2
    assert not capsys.readouterr().err
    assert len(names("task=mix inputs=a,b")) == 2
    assert "For a list, write 'inputs=[a,b]'" in capsys.readouterr().err


def test_deleting_a_key_or_a_preset_restores_the_default(config):
    assert config("experiment=quickstart ~val_every")["val_every"] is None
    for word in "~budget", "budget=null":
        assert config(f"experiment=fineweb_edu_3b {word}")["tokens"] is None
    steps = config("experiment=scaling_ladder ~steps.small ~force")["steps"]
    assert list(steps) == ["full", "large", "medium"]


def test_a_preset_can_be_put_in_another_package(config):
    assert config(f"{JOB} +tokenizer@vars.other=qwen3")["vars"]["other"]["name"].startswith("Qwen/")
    assert config("task=tokenize dataset@dataset=c4")["dataset"]["name"] == "en"


def test_the_users_own_groups_nest_and_combine(config, write):
    write("my/site/a.yaml", "# @package vars\na: 1")
    write("my/site/b.yaml", "# @package vars\nb: 2")
    write("my/site/disk/fast.yaml", "# @package vars\ndisk: fast")
    write("my/experiment/e.yaml", "# @package _global_\ndefaults:\n  - /site: a\n  - override /task: mix")
    assert config(f"-cd my {JOB} site=[a,b] site/disk=fast")["vars"] == {"a": 1, "b": 2, "disk": "fast"}
    assert config("-cd my experiment=e site=b")["vars"] == {"b": 2}
    write("my/site/c.yaml", "# @package _global_\ndefaults:\n  - /node: x")
    for name in "xy":
        write(f"my/node/{name}.yaml", f"# @package _global_\nvars: {{node: {name}}}")
    for line in f"{JOB} node=y site=c", "experiment=e site=c node=y":
        assert config(f"-cd my {line}")["vars"] == {"node": "y"}


@pytest.mark.parametrize(
    "value", ["1.10", "007", "no", "1234e567", "12:30", "3e9", "1_000", "2024-01-01", "0x10"]
)
def test_yaml_values_keep_their_text(value, write):
    recipe = f"sources: {{a: a}}\ngroups:\n  all:\n    path: b\n    metadata:\n      v: {value}\n"
    write("my/recipe/mine.yaml", recipe)
    write("my/experiment/e.yaml", f"# @package _global_\ntask: shard\nname: {value.replace(':', '')}")
    presets = Presets(Path("my").absolute())

    def settings(*typed):
        return jobs_of(rewrite(typed, presets), presets, False)[0].request.settings

    for chosen in "mine", "my/recipe/mine.yaml":
        assert settings("task=split", f"recipe={chosen}").recipe.groups[0].metadata == {"v": value}
    assert settings("experiment=e").name == value.replace(":", "")


@pytest.mark.parametrize(
    "text",
    [
        "task: tokenize\ndataset: c4\nval_every: 7",
        "defaults:\n  - config\n  - override task: tokenize\n  - override dataset: c4\n  - _self_\nval_every: 7",
        "defaults:\n  - task: tokenize\n  - dataset: c4\n  - shared",
        "defaults:\n  - _self_\n  - experiment: mine\nval_every: 1",
        "defaults:\n  - _self_\n  - task: tokenize\n  - dataset: c4\ndataset: {path: x}\nval_every: 7",
    ],
)
def test_a_config_file_is_run_in_each_usual_form(text, config, write):
    write("my/job.yaml", text)
    write("my/shared.yaml", "val_every: 7")
    write(
        "my/experiment/mine.yaml",
        "# @package _global_\ndefaults:\n  - override /task: tokenize\n  - override /dataset: c4\nval_every: 7",
    )
    for flags in "--config-path my --config-name job", "-cd my -cn job.yaml", "-cn my/job.yaml":
        found = config(flags)
        assert (found["task"], found["dataset"]["path"], found["val_every"]) == ("tokenize", "allenai/c4", 7)
    assert config("-cn my/job.yaml dataset.path=mine")["dataset"]["name"] is None


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_with_a_byte_order_mark_and_other_line_ends_read_alike(newline, config, run, write):
    write("my/experiment/e.yaml", "\ufeff# @package _global_\ntask: mix\ntokens: 7".replace("\n", newline))
    write("job.YAML", "\ufefftask: mix\ntokens: 7".replace("\n", newline))
    for line in "-cd my experiment=e", "-cn job.YAML":
        assert config(line)["tokens"] == 7 and "weights" in run(f"{line} --help")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("opening", ["", "---\n# @package _global_\n", "# Für uns\n# @package _global_\n"])
def test_an_experiment_sets_keys_at_the_top_however_it_opens_and_is_saved(opening, encoding, config, write):
    write("my/experiment/e.yaml", "")
    Path("my/experiment/e.yaml").write_text(
        f"{opening}defaults:\n- override /task: mix\ntokens: 7\n", encoding
    )
    assert config("-cd my experiment=e")["tokens"] == 7


def test_typed_presets_win_over_a_config_file(config, write):
    write("job.yaml", "task: tokenize\ntokens: 5\ndataset: {path: a, column: b}\ntracking: {enabled: true}")
    found = config("-cn job budget=1b dataset=c4")
    assert (found["tokens"], found["dataset"]["column"], found["tracking"]["enabled"]) == ("1B", None, False)
    assert config("-cn job dataset.path=c")["dataset"]["column"] == "b"


def test_a_copy_of_the_conf_folder_replaces_the_presets(config, write):
    shutil.copytree(CONF, "copy")
    write("copy/budget/1b.yaml", "# @package _global_\ntokens: 9")
    assert config(f"--config-path copy {JOB} budget=1b")["tokens"] == 9


def test_python_runs_a_config_file_that_is_a_sweep(write, rows):
    sweep = "hydra: {mode: MULTIRUN, sweeper: {params: {tokens: '100,200'}}}"
    write("job.yaml", f"task: tokenize\ndataset: in.jsonl\n{sweep}")
    made = prep.run(config_name="job.yaml", tracking="none")
    assert [each.settings["tokens"] for each in made] == [100, 200]


UNTRACKED = ["task=tokenize", "dataset=in.jsonl", "tracking=none"]


def test_one_swept_variable_drives_several_keys():
    write_jsonl("in.jsonl", rows := texts(100))
    assert main(["-m", *UNTRACKED, "vars.size=100,1k", "tokens=${vars.size}", "out=v_${vars.size}"]) == 0
    assert [written("v_100"), written("v_1k")] == [expected(rows, tokens=n) for n in (100, 1000)]


def test_a_variable_is_no_part_of_the_fingerprint(capsys):
    write_jsonl("in.jsonl", texts(100))
    assert main([*UNTRACKED, "vars.note=a"]) == main([*UNTRACKED, "vars.other.note=b"]) == 0
    assert "up to date" in capsys.readouterr().out


@pytest.mark.parametrize("typed, message", [("vars=1", "add .NAME"), ("var.size=1", "has no key var.size")])
def test_any_other_unknown_key_is_an_error(typed, message, capsys):
    assert main([*UNTRACKED, typed]) == 2
    assert message in capsys.readouterr().err


def test_a_table_has_dotted_names_and_no_nulls():
    assert table_of(text)({"a": {"b": 1, "c": None}, "d": True}) == {"a.b": "1", "d": "true"}


def test_a_token_format_needs_no_preset(run, rows, monkeypatch):
    options = Presets.options
    monkeypatch.setattr(Presets, "options", lambda *args: [each for each in options(*args) if each != "npy"])
    run(f"-m {JOB} val_tokens=0 format=npy,llmc 'out=${{format}}'")
    assert list(Path("npy").glob("*.npy")) and list(Path("llmc").glob("*.bin"))
    assert "no format called nyp" in run.refuses(f"{JOB} format=nyp")
