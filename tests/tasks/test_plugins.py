"""Tasks from outside prep: installed, named by their module, and written for the first release."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import prep.api
from prep import tasks
from prep.cli.help import complete
from prep.cli.main import main
from tests.conftest import FIRST_RELEASE, ROOT
from tests.corpora import expected, texts, write_jsonl, written

EXAMPLE = ROOT / "examples/prep-thin"
SOURCE = (EXAMPLE / "prep_thin.py").read_text()
FILES = "input=[a.txt,b.txt,c.txt]"
CORRECTED = """
from dataclasses import replace
from prep.api import Correction
wrong = lambda manifest: ["a.txt"] if manifest.settings["every"] == 2 else []
TASK = replace(TASK, corrections=[Correction(2, "it kept the wrong lines", wrong)])
"""
PHASED = (
    SOURCE
    + """
from dataclasses import replace
from prep import api

def phased(settings, job):
    paths = list(map(Path, settings.input))

    def count(stage, path):
        return {"lines": len(path.read_text().split())}

    def counting(stages):
        return api.Map(lambda: (api.Unit(path.name, path) for path in paths), count)

    def units(start):
        for number, path in list(enumerate(paths))[start.group :]:
            yield api.OrderedUnit(api.Position(number), 30, lambda path=path: iter([lambda: path]))

    def joining(stages):
        def consume(feed):
            stream = feed.stream(stages[0])
            for _, text in feed.results(api.Position()):
                stream.append("all.txt", text.encode())
            return [api.Outcome([stream.close("all.txt")], {"joined": 3})]

        return api.Fold("join", units, Path.read_text, consume)

    target = api.Target("thin", settings, list(map(api.Input.of_file, paths)), files=["all.txt"])
    return api.Plan([target], phases=[counting, joining])

TASK = replace(TASK, plan=phased)
"""
)


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """Forget the modules and the import path of each test."""
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name in "abc":
        Path(f"{name}.txt").write_text("".join(f"{name}{n}\n" for n in range(10)))
    yield
    forget()


def forget():
    tasks._loaded_by_reference.clear()
    for name in [name for name in sys.modules if re.match(r"lab\b|lab_", name)]:
        del sys.modules[name]


def in_folder(source=SOURCE):
    Path("lab").mkdir(exist_ok=True)
    Path("lab/steps.py").write_text(source)
    forget()
    return "task=lab.steps:TASK"


def install(source=SOURCE, name="thin", package="lab_thin"):
    """Lay a package out as pip does, on the import path."""
    (info := Path(package, f"{package}-1.dist-info")).mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\nSummary: Thins.\n")
    (info / "entry_points.txt").write_text(f"[prep.tasks]\n{name} = {package}:TASK\n")
    Path(package, f"{package}.py").write_text(source)
    sys.path.insert(0, os.path.abspath(package))
    forget()
    return f"task={name}"


@pytest.fixture(params=[install, in_folder], ids=["installed", "in the folder"])
def provide(request):
    return request.param


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        code = main([*shlex.split(line), *([] if "tracking" in line else ["tracking=none"])])
        said = "".join(capsys.readouterr())
        assert code == status, said
        return said

    return run


def thinned(folder, every):
    lines = {name: Path(folder, f"{name}.txt").read_text().split() for name in "abc"}
    return lines == {name: [f"{name}{n}" for n in range(0, 10, every)] for name in "abc"}


def test_a_plugin_has_typed_keys_help_completion_and_a_fingerprint(provide, run):
    task = provide()
    assert "every=10" in run(f"{task} --help") and complete(f"prep {task} ev") == ["every="]
    assert "Did you mean every?" in run(f"{task} evry=2", status=2)
    assert "at least 1" in run(f"{task} every=0", status=2)
    assert "dry run" in run(f"{task} {FILES} out=o dry_run=true") and not Path("o").exists()
    assert re.search(r"lines +15", run(f"{task} {FILES} every=2 out=o")) and thinned("o", 2)
    assert "up to date" in run(f"{task} {FILES} every=2 out=o")
    assert "every was 2" in run(f"{task} {FILES} every=3 out=o", status=1)


def test_both_ways_to_name_a_plugin_share_its_artifacts(run):
    run(f"{in_folder()} {FILES} out=o")
    assert "up to date" in run(f"{install()} {FILES} out=o")


def test_a_plugin_resumes_and_divides_its_units_among_ranks(run):
    noting = "open('done', 'a').write(source.stem); assert source.stem != open('stop').read()"
    task = in_folder(SOURCE.replace("        file, kept =", f"        {noting}\n        file, kept ="))
    Path("stop").write_text("c")
    with pytest.raises(AssertionError):
        main([task, FILES, "workers=1", "out=o", "tracking=none"])
    Path("stop").write_text("")
    run(f"{task} {FILES} out=o")
    assert Path("done").read_text() == "abcc" and thinned("o", 10)
    for rank, done in enumerate(["ac", "b"]):
        Path("done").write_text("")
        run(f"{task} {FILES} out=r workers=1 layout.world_size=2 layout.rank={rank}")
        assert Path("done").read_text() == done
    assert thinned("r", 10)


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_plugin_runs_in_a_launchers_processes_with_the_jobs_environment(provide, launcher, cli):
    task = provide(SOURCE.replace('{"lines": kept}', "{\"lines\": int(__import__('os').environ['N'])}"))
    keys = [FILES, "every=2,5", "out=o${every}", f"hydra/launcher={launcher}", "hydra.job.env_set.N=${every}"]
    cli("-m", task, *keys, env={"PYTHONPATH": f"{ROOT}:{os.path.abspath('lab_thin')}"})
    assert thinned("o2", 2) and thinned("o5", 5)
    assert json.loads(Path("o5/thin.prep.json").read_text())["stats"] == {"lines": 15}


def test_a_plugin_is_a_recorded_pipeline_step_that_replays(provide, run):
    import mlflow

    write_jsonl("in.jsonl", rows := texts(50))
    steps = f"task=pipeline steps={EXAMPLE}/pipeline.yaml steps.thin.{provide()} steps.thin.input=in.jsonl"
    run(f"{steps} hydra.run.dir=o tracking=local")
    client = mlflow.MlflowClient(f"sqlite:///{Path('outputs/mlflow.db').absolute()}")
    [step] = client.search_runs([client.get_experiment_by_name("prep").experiment_id], "run_name = 'thin'")
    assert (step.data.params["every"], step.data.metrics["lines"]) == ("2", 25)
    forget()
    run("--config-path o/.hydra out=again")
    assert written("again/tokens") == written("o/tokens") == expected(rows[::2], val_tokens=0)


def test_verify_inspect_and_a_rerun_know_a_plugins_corrections(provide, run):
    run(f"{provide()} {FILES} every=2 out=o")
    task = provide(SOURCE + CORRECTED)
    named = "plugins=lab.steps:TASK" if provide is in_folder else ""
    assert "it kept the wrong lines" in run(f"task=verify input=o {named}", status=1)
    assert "outdated" in (shown := run(f"task=inspect input=o {named}")) and f"prep {task} " in shown
    assert "it kept the wrong lines" in run(f"{task} {FILES} every=2 out=o")
    assert "no faults" in run(f"task=verify input=o {named}")


def test_a_module_that_a_manifest_names_is_never_imported(run):
    run(f"{in_folder()} {FILES} out=o")
    in_folder("open('imported', 'w')")
    assert "add plugins=package.module:TASK" in run("task=verify input=o")
    manifest = Path("o/thin.prep.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"task": "lab.steps:TASK"}))
    run("task=verify input=o")
    run("task=inspect input=o")
    assert not Path("imported").exists()


def test_help_lists_plugins_without_importing_them_and_a_broken_one_stops_no_other(run):
    install("import nothing_of_this_name", "broken", "lab_broken")
    install(name="mix", package="lab_mix")
    install()
    listed = run("--help")
    assert re.search(r"thin +Thins\. \(plugin: lab_thin\)", listed) and "hidden by the built-in" in listed
    assert not [name for name in sys.modules if name.startswith("lab_")]
    assert complete("prep task=t") == ["task=thin ", "task=tokenize ", "task=train_tokenizer "]
    said = run("task=broken", status=2)
    assert all(part in said for part in ["lab_broken", "nothing_of_this_name", "lab_broken.py, line 1"])
    run(f"task=thin {FILES}")
    assert "Did you mean thin?" in run("task=thim", status=2)
    install(package="lab_other")
    assert "lab_other and lab_thin both" in run("task=thin", status=2)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("import itertools", "raise SystemExit(3)", "SystemExit"),
        ("import itertools", "def (", "SyntaxError"),
        ("TASK = Task(", "OTHER = Task(", "has no attribute 'TASK'"),
        ("TASK = Task(", "TASK = dict(", "not a prep.api.Task"),
        ('name="thin"', 'name="mix"', "mix is a built-in task"),
        ('name="thin"', 'name="../up"', "must be of letters"),
        (
            "    every: int = key(",
            "    seed: int = 0\n    every: int = key(",
            "seed must be declared with key(",
        ),
        ("    every: int", "    out: int", "prep itself uses the key out"),
        ("    every: int", "    staging: int", "prep itself uses the key staging"),
        ("key(10, positive,", "key(10, Path,", "cannot be stored in a manifest"),
        ("key(10, positive,", 'key("1k", positive,', "write 1000 instead of '1k'"),
        ("key((), list_of(location)", 'key("a", list_of(str)', "write ('a',) instead of 'a'"),
        ("key((),", "key([],", "lab/steps.py, line"),
        ("key(10, positive,", "key(10, int,", "every=x: invalid literal"),
    ],
)
def test_a_mistake_in_a_plugin_is_named(old, new, message, run):
    assert message in run(f"{in_folder(SOURCE.replace(old, new))} every=x", status=2)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("return Plan(", "Plan(", "plan returned NoneType"),
        ("Plan([target]", "Plan(target", "a list of targets"),
        ("units=units", "units", "units=Map("),
        ("units=units", "list, units", "units=Map("),
        ("total=len(", "len(", "total=..."),
        ("Input.of_file(source)", "source", "a list of Input"),
        ("Input.of_file(source)", "Input.of_file(source.parent)", "is a folder"),
        ("files=names", "files=sources", "each a str"),
        ("lambda: (Unit", "(Unit", "must be a function"),
        ("Unit(source.name,", "Unit(source,", "a str as the key"),
        ("stage.keep(file,", "(file,", "created a.txt but did not call stage.keep"),
        ('{"lines": kept}', '{"lines": {kept}}', "must return JSON data"),
        ('{"lines": kept}', "kept", "a dict of numbers"),
        ("units=units", "lambda stages: None, units=units", "one Outcome for each stage"),
        ("files=names", 'files=[*names, "total.txt"]', "names total.txt"),
    ],
)
def test_a_mistake_in_a_plan_is_named_and_the_corrected_code_finishes_the_job(old, new, message, run):
    assert message in run(f"{in_folder(SOURCE.replace(old, new))} {FILES} workers=1 out=o", status=1)
    assert not Path("o/thin.prep.json").exists()
    assert re.search(r"lines +3", run(f"{in_folder()} {FILES} out=o")) and thinned("o", 10)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_plugin_has_a_map_and_then_a_fold(ranks, run):
    for rank in range(ranks):
        run(f"{in_folder(PHASED)} {FILES} out=o layout.world_size={ranks} layout.rank={rank}")
    assert Path("o/all.txt").read_text() == "".join(f"{name}{n}\n" for name in "abc" for n in range(10))
    assert json.loads(Path("o/thin.prep.json").read_text())["stats"] == {"lines": 30, "joined": 3}


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("[counting, joining]", "[counting(None), joining]", "must be a list of functions"),
        ("return api.Fold(", "api.Fold(", "returned NoneType, not a Map or a Fold"),
        ("paths), count)", "paths))", "needs a function that does a unit"),
        ('api.Fold("join"', 'api.Fold("a.txt"', "two phases have the key a.txt"),
        ("[counting, joining]", "[counting, counting]", "two phases have the key a.txt"),
        ("Path.read_text, consume", "None, consume", "a str and three functions"),
        ("api.Position(number)", "number", "must yield OrderedUnit(Position"),
        ("api.Position(number)", "api.Position()", "positions must rise"),
        ("iter([lambda: path])", "iter([path])", "must each be a function"),
        ("return [api.Outcome(", "[api.Outcome(", "consume must return a list with one Outcome"),
        ('[stream.close("all.txt")]', '["all.txt"]', "the entries of kept files"),
        ('{"joined": 3}', '{"joined": {3}}', "must be JSON data"),
    ],
)
def test_a_mistake_in_a_phase_is_named_and_the_corrected_code_finishes_the_job(old, new, message, run):
    assert old in PHASED
    assert message in run(f"{in_folder(PHASED.replace(old, new))} {FILES} out=o", status=1)
    assert not Path("o/thin.prep.json").exists()
    assert re.search(r"lines +30", run(f"{in_folder(PHASED)} {FILES} out=o"))


def test_a_fold_whose_results_ranks_cannot_store_is_named(run):
    source = PHASED.replace("counting, joining", "joining").replace("Path.read_text", "Path.read_bytes")
    assert "it needs `store`" in run(
        f"{in_folder(source)} {FILES} out=o layout.world_size=2 layout.rank=1", 1
    )


def test_a_missing_key_is_reported_by_the_plan_even_if_the_label_needs_it(run):
    task = in_folder(
        SOURCE.replace("label=lambda settings: ", "label=lambda settings: settings.input[0] or ")
    )
    assert "Say what to read" in run(task, status=2)


def test_a_module_named_without_its_variable_gets_a_hint(run):
    in_folder()
    assert "write task=lab.steps:TASK" in run("task=lab.steps", status=2)


def test_completion_offers_the_words_of_a_choice():
    choice = '\n    side: str = key("top", prep.api.one_of("top", "end"), "Which.")\n    every: int'
    task = in_folder("import prep.api\n" + SOURCE.replace("\n    every: int", choice))
    assert complete(f"prep {task} side=") == ["side=end ", "side=top "]


def test_inspect_finds_a_token_in_a_plugins_json_lines(run):
    write_jsonl("in.jsonl", texts(50))
    run(
        f"task=pipeline steps={EXAMPLE}/pipeline.yaml steps.thin.{in_folder()} steps.thin.input=in.jsonl out=o"
    )
    found = json.loads(run("task=inspect input=o/tokens at=0 json=true"))
    assert (found["file"], found["row"], found["notes"]) == (os.path.abspath("o/thin/in.jsonl"), 0, [])


def test_files_in_lists_a_folder_in_natural_order_without_preps_own_files():
    wanted = ["raw/a/p-2.json", "raw/a/p-10.json", "raw/b.json"]
    for name in [*wanted, "raw/.prep/x.json", "raw/x.prep.json", "raw/out/b.json", "raw/c.txt"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("raw/a/loop").symlink_to("..")
    job = prep.api.Job("thin", Path("raw/out").absolute())
    assert prep.api.files_in("raw", "*.json", job) == list(map(Path, wanted))
    for folder, message in ("raw", "no file that"), ("raw/c.txt", "is a file"), ("raw/out", "both the input"):
        with pytest.raises(prep.api.InputError, match=message):
            prep.api.files_in(folder, "*.csv", job)


def test_the_manuals_folder_example_notices_a_change_and_outlives_its_input(run):
    [source] = re.findall(r"(?s)# lab/redact.py\n(.*?)```", (ROOT / "tests/released/manual.md").read_text())
    Path("raw/en").mkdir(parents=True)
    Path("raw/en/a.jsonl").write_text(f'{{"text": "to a@b.org"}}\n{{"text": "{"x" * 99}"}}\n')
    job = f"{in_folder(source)} input=raw mask.text=X max_line=50B out=o"
    run(job)
    assert Path("o/en/a.jsonl").read_text() == '{"text": "to X"}\n'
    Path("raw/en/a.jsonl").write_text("{\n")
    assert "holds another artifact" in run(job, status=1)
    assert "a.jsonl, line 1" in run(f"{job} force=true", status=1)
    shutil.rmtree("raw")
    assert "reused without checking its inputs" in run(job)


def test_text_in_brackets_can_be_typed_swept_and_rebuilt(run):
    mask = '\n    mask: str = key("x", prep.api.text, "Text.")\n    every: int'
    task = in_folder("import prep.api\n" + SOURCE.replace("\n    every: int", mask))
    assert "needs inner quotes" in run(f"{task} {FILES} mask=[A]", status=2)
    run(f"""-m {task} {FILES} 'mask="[A]","[B,C]"' 'out=o${{hydra:job.num}}'""")
    masks = [prep.api.Manifest.read(Path(f"o{n}/thin.prep.json")).settings["mask"] for n in (0, 1)]
    assert masks == ["[A]", "[B,C]"]
    [command] = re.findall(r"prep (task=.*)", run("task=inspect input=o1"))
    assert "up to date" in run(command)
    [made] = prep.run("lab.steps:TASK", input="[a.txt,b.txt]", mask="[A]", tracking="none")
    assert made.settings["mask"] == "[A]" and len(made.files) == 2


def test_a_quoted_list_of_mappings_is_still_a_list(run):
    assert "prefix: b" in run("""task=merge 'input="[{path:a,prefix:b}]"' --cfg job""")


def test_a_plugins_keys_may_have_the_names_of_groups_and_any_parser(run):
    keys = """
    format: str = key("csv", prep.api.text, "A key, not the group.")
    steps: int = key(1, positive, "A key, not a pipeline's file.")
    dataset: str | None = key(None, location, "A key, not the group.")
    chunk: int = key(2**20, prep.api.parse_size, "Not a round number.")
    seconds: int = key(60, lambda minutes: 60 * int(minutes), "Typed in minutes.")
    every: int"""
    task = in_folder("import prep.api\n" + SOURCE.replace("\n    every: int", keys))

    def settings(folder):
        stored = json.loads(Path(folder, "thin.prep.json").read_text())["settings"]
        return [stored[name] for name in ("format", "steps", "chunk", "seconds")]

    run(f"{task} {FILES} out=plain")
    assert settings("plain") == ["csv", 1, 2**20, 60]
    run(f"{task} {FILES} format=npy steps=5 dataset=c4 chunk=3kB seconds=2 'hydra.run.dir=${{format}}'")
    run("--config-path npy/.hydra out=again")
    assert settings("npy") == settings("again") == ["npy", 5, 3000, 120]
    [command] = re.findall(r"prep (task=.*)", run("task=inspect input=again plugins=lab.steps:TASK"))
    assert "up to date" in run(command)


@pytest.fixture(scope="module")
def released_guide():
    shown = subprocess.run(
        ["git", "-C", ROOT, "show", f"{FIRST_RELEASE}:docs/adding-a-task.md"], capture_output=True, text=True
    )
    if shown.returncode:
        pytest.skip(f"This copy lacks commit {FIRST_RELEASE}. Use a full clone.")
    blocks = dict(re.findall(r"(?ms)^```(\w+)\n(.*?)^```", shown.stdout))
    return blocks | {"upgraded": re.sub(r"from prep\.\S+ import", "from prep.api import", blocks["python"])}


def test_the_first_releases_example_works_as_a_plugin_with_ranks(provide, released_guide, run):
    task = provide(released_guide["upgraded"])
    for rank in 0, 1:
        run(f"{task} input=a.txt every=5 out=o layout.world_size=2 layout.rank={rank}")
    assert Path("o/a.txt").read_text() == "a0\na5\n"
    assert "no faults" in run("task=verify input=o")


def test_the_first_releases_example_feeds_the_next_step_of_a_pipeline(released_guide, run):
    write_jsonl("in.jsonl", rows := texts(50))
    install(released_guide["upgraded"])
    run(f"task=pipeline steps={EXAMPLE}/pipeline.yaml steps.thin.input=in.jsonl out=o")
    assert written("o/tokens") == expected(rows[::2], val_tokens=0)
    assert "No data files" in run("task=tokenize dataset=./o/tokens", status=1)


def test_the_first_releases_example_works_inside_prep_and_reuses_its_artifact(
    released_guide, first_release, cli
):
    def add_task(root, source):
        shutil.copytree(root / "prep", "prep", dirs_exist_ok=True)
        shutil.copytree(root / "conf", "conf", dirs_exist_ok=True)
        Path("prep/tasks/thin.py").write_text(released_guide[source])
        Path("conf/task/thin.yaml").write_text(released_guide["yaml"])
        registry = Path("prep/tasks/__init__.py")
        registry.write_text(registry.read_text().replace('"hidden_states",\n', '"hidden_states",\n"thin",\n'))

    job = ["task=thin", "input=a.txt", "every=5", "out=o"]
    add_task(Path(first_release.env["PYTHONPATH"]), "python")
    cli(*job)  # python -m finds the copy in the current folder first
    shutil.rmtree("prep")
    add_task(ROOT, "upgraded")
    assert "up to date" in cli(*job).stdout and "Keep every n-th line" in cli("--help").stdout


def test_the_manual_shows_the_example_and_lists_the_whole_api():
    guide = (ROOT / "docs/extending.md").read_text()
    [entry_point] = re.findall(r"(?s)```toml\n(.*?)```", guide)
    assert SOURCE in guide and entry_point in (EXAMPLE / "pyproject.toml").read_text()
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in prep.api.__all__ if not re.search(rf"`{name}[`(]", page)] == []


@pytest.mark.peer
def test_the_example_package_installs_and_runs_as_a_pipeline_step():
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", "site"]
    subprocess.run([*pip, EXAMPLE], check=True)
    write_jsonl("in.jsonl", rows := texts(50))
    keys = ["task=pipeline", f"steps={EXAMPLE}/pipeline.yaml", "steps.thin.input=in.jsonl", "out=o"]
    program, env = Path(sys.executable).with_name("prep"), os.environ | {"PYTHONPATH": f"{ROOT}:site"}
    subprocess.run([program, *keys, "tracking=none"], check=True, env=env)
    assert written("o/tokens") == expected(rows[::2], val_tokens=0)
    # Unlike python -m, the console script does not have the current folder on its path.
    subprocess.run([program, in_folder(), FILES, "out=p", "tracking=none"], check=True, env=env)
    assert thinned("p", 10)
