"""Earlier artifacts of chats are rebuilt if they may be wrong, and reused if they are right."""

import json
import shutil
from pathlib import Path

import pytest

import prep
from prep.engine.lineage import Revisions
from prep.engine.manifest import Manifest
from prep.migrations.chats import CLEAN_CORRECTION
from tests.chat.models import alternating, save_model, template
from tests.corpora import write_jsonl
from tests.inspection.made import faults

CHAT = alternating("Capital?", "Sydney.", "Again.", "Canberra.")


def write(name, chats):
    Path(name).write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def run(name, model, **keys):
    [manifest] = prep.run(
        "samples", dataset={"path": f"{name}.jsonl"}, model=model, out=name, tracking="none", **keys
    )
    return manifest


def test_samples_in_the_source_order_are_kept_and_reused_with_shuffle_false(first_release, second_release):
    model = save_model(template())
    write("chats.jsonl", [CHAT])
    write_jsonl("text.jsonl", ["Plain text."])
    first_release("task=samples", "dataset.path=text.jsonl", f"model={model}", "out=text")
    second_release("task=samples", "dataset.path=chats.jsonl", f"model={model}", "out=chats")
    for name in "text", "chats":
        created = Manifest.read(Path(name, "samples.prep.json")).created
        with pytest.raises(prep.PrepError, match="shuffle=false"):
            run(name, model)
        assert (run(name, model, shuffle=False).created, faults(name)) == (created, [])


def test_the_second_release_is_flagged_only_where_a_fault_is_possible(second_release):
    model = save_model(template())
    Path("t.jinja").write_text(template())
    shutil.copytree(model, "mamba")
    Path("mamba/config.json").write_text(
        json.dumps({"model_type": "llama", "layer_types": ["linear_attention"]})
    )
    write_jsonl("a.jsonl", [{"id": "a", "messages": CHAT[:length]} for length in (2, 4, 4)])
    write_jsonl("b.jsonl", [{"prompt": "a", "response": "b", "context": each} for each in "cd"])
    write_jsonl("c.jsonl", [{"messages": alternating("x" * n, "y")} for n in (1, 2, 5000)])
    write_jsonl("d.jsonl", [{"messages": [turn | {"id": n} for turn in CHAT]} for n in range(2)])
    sft = f"task=sft model={model} dataset.path"
    jobs = {
        f"{sft}=a.jsonl pack=true": None,
        f"{sft}=b.jsonl": "a column of text",
        f"{sft}=a.jsonl val_samples=1": "a reply of val",
        f"{sft}=a.jsonl chat_template=t.jinja": "not saved",
        "task=sft model=./mamba dataset.path=a.jsonl pack=true": "see each other",
        f"{sft}=c.jsonl val_samples=1": None,
        "task=clean dataset.path=a.jsonl dedup=exact": None,
        "task=clean dataset.path=b.jsonl dedup=exact": "compared without",
        "task=clean dataset.path=d.jsonl dedup=exact": "ids of their turns",
    }
    second_release.run_all(f"{line} out=o{number}" for number, line in enumerate(jobs))
    for number, (line, fault) in enumerate(jobs.items()):
        if "task=clean" in line:
            found = Revisions([CLEAN_CORRECTION]).defects(Manifest.read(Path(f"o{number}/clean.prep.json")))
        else:
            found = faults(f"o{number}")
        assert fault in str(found) if fault else not found, line
    keys = {"dataset": {"path": "c.jsonl"}, "model": model, "out": "o5", "val_samples": 1, "tracking": "none"}
    with pytest.raises(prep.PrepError, match="max_length=4096"):
        prep.run("sft", **keys)
    assert prep.run("sft", max_length=4096, **keys)[0].revision == 1


def test_samples_are_not_reused_once_the_stop_tokens_change():
    write("a.jsonl", [CHAT])
    model = save_model(template(close=""), ["<eos>"])
    assert run("a", model).stats["first_samples"][0][1] == "Sydney.<eos>"
    ids = json.loads(Path(model, "tokenizer.json").read_text())["added_tokens"]
    user = next(token["id"] for token in ids if token["content"] == "<user>")
    Path(model, "generation_config.json").write_text(json.dumps({"eos_token_id": user}))
    with pytest.raises(prep.PrepError, match="force=true"):
        run("a", model)
    assert run("a", model, force=True).stats["first_samples"][0][1] == "Sydney.<user>"
    assert run("a", model).created == run("a", model).created
