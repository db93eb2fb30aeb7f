"""No file that prep, Hydra or MLflow writes holds a secret."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from prep.api import InputError, files_in
from prep.core.errors import ConflictError
from prep.core.secrets import is_secret, redact, redact_all, redact_script
from prep.core.settings import key, text
from tests.conftest import ROOT
from tests.corpora import texts, write_jsonl
from tests.engine import toy
from tests.servers import FileServer

SECRET = "Zq7/MadeUp+Value"


def holding(secret):
    return [
        str(path) for path in Path().rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
    ]


@pytest.mark.parametrize(
    "name",
    [
        "AWS_SECRET_ACCESS_KEY",
        "aws_session_token",
        "HF_TOKEN",
        "WANDB_API_KEY",
        "wandb_key",
        "apiKey",
        "clientSecret",
        "PGPASSWORD",
        "db_pass",
        "private_key",
        "AZURE_STORAGE_CONNECTION_STRING",
        "AWS_ACCESS_KEY_ID",
        "Authorization",
        "github.pat",
        "HF_TOKEN_READ",
        "HFTOKEN",
        "OPENAI_KEY_PROD",
        "SSH_KEY_B64",
        "AUTH_HEADER",
        "SLACK_WEBHOOK_URL",
        "DB_PW",
        "wandbkey",
    ],
)
def test_a_name_that_suggests_a_secret_is_masked_in_every_form(name):
    forms = [
        f"{name}=hunter2",
        f"export {name}='a hunter2'",
        f"x={{a:1,{name}:hunter2}}",
        f'{{"{name}": "hunter2"}}',
    ]
    assert "hunter2" not in str(redact_all({"a": {name: "hunter2"}, name: ["hunter2"]}))
    assert "hunter2" not in str(list(map(redact_script, forms)))


@pytest.mark.parametrize(
    "name",
    [
        *(
            "tokens",
            "val_tokens",
            "tokenizer",
            "tokenizer.eos",
            "eos_token",
            "text_key",
            "author",
            "secretary",
        ),
        *("token_budget", "eos_token_id", "HF_TOKEN_PATH", "key_column", "monkey", "tiktoken", "auth.region"),
    ],
)
def test_an_ordinary_name_is_not(name):
    assert not is_secret(name) and redact_script(f"{name}=3") == f"{name}=3"


def test_paths_conditions_and_the_names_of_steps_are_left_alone():
    step = {"task": "clean", "dataset": {"path": "s3://b/part-?/api_key=3/", "where": "has_secret=false"}}
    assert redact_all({"steps": {"no_secrets": step}}) == {"steps": {"no_secrets": step}}
    assert not is_secret("steps.no_secrets.task")


def test_numbers_tables_and_the_queries_of_stores():
    config = {"password": 4711, "credentials": {"user": "me"}, "token": 7, "glob": "s3://b/part-?.jsonl"}
    assert redact_all(config) == config | {"password": "***", "credentials": {"user": "***"}}
    assert redact_all({"launcher": {"setup": ["export HF_TOKEN=a"]}}) == {
        "launcher": {"setup": ["export HF_TOKEN=***"]}
    }
    assert redact("out=s3://b/out?X-Amz-Signature=hunter2 now") == "out=s3://b/out?*** now"


@pytest.mark.parametrize(
    "keys",
    [
        [
            "-m",
            "hydra.sweep.dir=runs",
            "hydra.sweep.subdir=one",
            "hydra/launcher=submitit_local",
            "+hydra.job.env_set.HF_TOKEN=MadeUp",
        ],
        [
            "hydra.run.dir=runs/${hydra.job.override_dirname}",
            f"+hydra.job.env_set.AWS_SECRET_ACCESS_KEY={SECRET}",
        ],
        ["-m", "hydra.sweep.dir=runs", "format=npy,llmc", f"+hydra.job.env_set={{DB_PASS:'{SECRET}'}}"],
    ],
)
def test_a_secret_reaches_no_file(cli, keys):
    job = [
        "task=tokenize",
        f"dataset.path={write_jsonl('a.jsonl', texts(20))}",
        "val_tokens=0",
        "tracking=local",
    ]
    done = cli(*keys, *job, f"vars.wandb_key={SECRET}1", "tracking.tags.note=by-${vars.wandb_key}")
    assert list(Path().rglob("hydra.yaml")) and holding("wandb_key")
    assert holding("MadeUp") == [] and "MadeUp" not in done.stdout + done.stderr + str(
        list(Path().rglob("*"))
    )


def test_a_masked_key_that_shapes_the_bytes_still_tells_requests_apart(monkeypatch):
    @dataclass(frozen=True)
    class Settings(toy.Settings):
        salt_key: str = key("none", text, "")

    monkeypatch.setattr(toy, "Settings", Settings)
    Path("source").write_text("text")
    assert toy.Toy().run(salt_key="hunter2").built and holding("hunter2") == []
    assert toy.Toy().run(salt_key="hunter2").reused
    with pytest.raises(ConflictError, match="salt_key was") as refusal:
        toy.Toy().run(salt_key="hunter3")
    assert "hunter" not in str(refusal.value) and "To reuse" not in str(refusal.value)


@pytest.mark.parametrize(
    "keys, message",
    [
        ("task=mix inputs={url}", "mix reads"),
        ("task=sft dataset=./a.jsonl model={url}", "Cannot read"),
        ("task=prep_thin:TASK input={url}", "only a local path"),
        ("task=pipeline steps={url}", "only a local path"),
    ],
)
def test_a_url_leaves_no_secret_in_the_name_of_a_run_or_in_an_error(cli, keys, message):
    write_jsonl("a.jsonl", texts(20))
    shutil.copy(ROOT / "examples/prep-thin/prep_thin.py", ".")
    with FileServer(".") as server:
        url = server.url.replace("://", "://me:MadeUp@") + "/a.jsonl?sig=MadeUp/MadeUp"
        said = cli.fails(*keys.format(url=url).split(), "tracking=local")
    assert message in said and "MadeUp" not in said + str(list(Path().rglob("*")))
    assert holding("MadeUp") == []


def test_files_in_refuses_a_url_without_showing_its_secrets():
    with pytest.raises(InputError, match=r"^s3://\*\*\*@bucket/raw is a URL"):
        files_in("s3://me:MadeUp@bucket/raw", "*", SimpleNamespace(out=Path("out")))
