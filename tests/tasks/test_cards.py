"""Model cards, as huggingface_hub reads them."""

import json
import os
import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from prep import PrepError
from prep.cli.main import main
from tests import models_made
from tests.safetensors_made import run
from tests.stores.conftest import bucket, s3  # noqa: F401

HEAD = "license: apache-2.0\nbase_model: org/small\nlanguage: [en, no]\npipeline_tag: text-generation"


def source(folder, head=HEAD, seed=0, encoding="utf-8", newline="\n"):
    models_made.model(folder=folder, seed=seed)
    Path(folder, "README.md").write_text(f"---\n{head}\n---\n# Theirs\n", encoding, newline=newline)


def card_of(input, out="out", variant="bf16"):
    run("convert", input=input, variants=variant, save_as="model", out=out)
    return ModelCard.load(f"{out}/{variant}/README.md")


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_the_sources_metadata_is_carried_through_each_step_and_no_path_is(encoding, newline):
    source("private", encoding=encoding, newline=newline)
    card_of("private", "first")
    card = card_of("first/bf16", variant="fp8_dynamic")
    assert card.data.to_dict() == {
        "license": "apache-2.0",
        "base_model": "org/small",
        "base_model_relation": "finetune",
        "language": ["en", "no"],
        "pipeline_tag": "text-generation",
        "library_name": "transformers",
    }
    assert "vllm serve" in card.text and "Quantised: 14 layers" in card.text
    assert not re.search(f"private|first|{re.escape(os.getcwd())}", card.content)


def test_the_cards_code_loads_the_model(monkeypatch):
    source("base")
    code, names = re.search("```python\n(.*?)```", card_of("base").text, re.DOTALL)[1], {}
    monkeypatch.chdir("out/bf16")
    exec(code, names)
    assert type(names["model"]).__name__ == "LlamaForCausalLM"


@pytest.mark.parametrize(
    "head", ["base_model: /home/me/m", "base_model: runs/7", "license: null", "Just a subtitle"]
)
def test_nothing_is_guessed_and_a_local_base_model_is_not_named(head):
    source("runs/7", head)
    Path("runs/7/LICENSE").write_text("Apache License")
    assert card_of("runs/7").data.to_dict() == {"library_name": "transformers"}


@pytest.mark.parametrize(
    ("head", "words"),
    [
        ("license: mit\nname: a: b", "not valid YAML.*line 3"),
        ("license:\xa0mit\nlanguage: en", "line 2 has a no-break space"),
        ("license:mit", "space after the colon"),
        ("license: {a: b}", "license must be a short name"),
        ("license: [mit, 'Ours (see LICENSE)']", "license must be a short name"),
        ("license: other\nlicense_name: Ours, version 2", "license_name must be a short name"),
    ],
)
def test_a_licence_that_cannot_be_read_stops_the_job_before_the_work(head, words):
    source("base", head)
    with pytest.raises(PrepError, match=words):
        card_of("base")
    assert not Path("out").exists()


@pytest.mark.parametrize(("licence", "carried"), [("apache-2.0", "apache-2.0"), ("gemma", None)])
def test_a_merge_names_all_bases_and_a_licence_only_if_they_agree(licence, carried):
    source("a")
    source("b", f"license: {licence}\nbase_model: org/other", seed=1)
    run("average", input=["a", "b"], method="slerp", out="soup")
    for card in ModelCard.load("soup/README.md"), card_of("soup"):
        assert (card.data.license, card.data.base_model) == (carried, ["org/small", "org/other"])
        assert card.data["base_model_relation"] == "merge"
    assert licence in Path("soup/README.md").read_text()


def test_an_edited_card_is_kept_and_any_other_follows_the_weights(capsys):
    source("base")
    card_of("base")
    path = Path("out/bf16/README.md")
    source("base", "license: mit", seed=1)
    run("convert", input="base", variants="bf16", save_as="model", out="out", force=True)
    assert ModelCard.load(path).data.license == "mit"
    path.write_text(edited := path.read_text() + "Our own words.\n")
    assert main(["task=verify", "input=out"]) == 0
    source("base", seed=2)
    run("convert", input="base", variants="bf16", save_as="model", out="out", force=True)
    assert path.read_text() == edited and "has been edited" in capsys.readouterr().err


@pytest.mark.peer
def test_a_folder_in_an_object_store_gets_its_card(s3, bucket):  # noqa: F811
    source("base")
    run("convert", input="base", variants="bf16", save_as="model", out=f"s3://{bucket}/o")
    assert (
        ModelCard(s3.get_object(Bucket=bucket, Key="o/bf16/README.md")["Body"].read().decode()).data.license
        == "apache-2.0"
    )
    assert not s3.list_objects_v2(Bucket=bucket, Prefix="o/.prep/")["KeyCount"]


def test_a_pipelines_evaluation_reaches_the_card_of_each_model_that_it_made():
    source("base")
    models_made.tokenizer("base")
    Path("private").mkdir()
    Path("private/text.jsonl").write_text('{"text": "w2 w3 w4 w5 w6 w7 w8 w9"}\n' * 4)
    Path("steps.yaml").write_text("""
    made: {task: convert, input: base, variants: [bf16, fp8_dynamic]}
    judged:
      task: evaluate
      input: ["${steps.made.out}/fp8_dynamic", "${steps.made.out}/bf16", base]
      reference: base
      dataset: private/text.jsonl
    """)
    theirs = Path("base/README.md").read_text()
    for _ in range(2):
        assert main(["task=pipeline", "steps=steps.yaml", "out=o", "tracking=none"]) == 0
        entries = json.loads(Path("o/judged/evaluation.json").read_text())
        for variant, entry in zip(["fp8_dynamic", "bf16"], entries, strict=False):
            text = ModelCard.load(f"o/made/{variant}/README.md").text
            assert f"| {entry['perplexity']:.2f} | {entry['kl']:.4f} |" in text
            assert "private" not in text and os.getcwd() not in text
    assert Path("base/README.md").read_text() == theirs and main(["task=verify", "input=o/made"]) == 0
