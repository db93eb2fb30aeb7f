"""Models that are not on this machine, and the published recipes from WARC files to tokens."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from prep.core.errors import PrepError
from tests.cleaning.fasttext_made import write_fasttext
from tests.cleaning.made import clean, kept, removed
from tests.corpora import gpt2, write_jsonl
from tests.crawls_made import crawl
from tests.hub_server import HubServer
from tests.servers import FileServer

LANGUAGES = {"boats": [9, 0], "Boote": [0, 9]}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


def test_the_default_language_model_comes_from_the_hub_and_stays_at_its_commit(tmp_path, monkeypatch):
    write_jsonl("a.jsonl", ["boats", "Boote"])
    with HubServer(tmp_path / "hub") as hub:
        template = f"{hub.url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        own = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }
        for name, value in (own | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        with pytest.raises(PrepError, match=r"hf download cis-lmu/glotlid model\.bin.*language_model=FILE"):
            clean("a.jsonl", language="de")
        folder = hub.commit("cis-lmu/glotlid")
        write_fasttext(folder / "model.bin", LANGUAGES, ["eng_Latn", "deu_Latn"])
        write_fasttext(folder / "model_v1.bin", LANGUAGES, ["deu_Latn", "eng_Latn"])
        first = clean("a.jsonl", language="de")
        clean("a.jsonl", "named", language="de", language_model="hf://cis-lmu/glotlid/model_v1.bin")
        assert [kept(out)[0]["text"] for out in ("out", "named")] == ["Boote", "boats"]
        hub.commit("cis-lmu/glotlid")
        assert clean("a.jsonl", language="de").inputs == first.inputs
        with pytest.raises(PrepError, match=r"language_model: .* 0 fastText files"):
            clean("a.jsonl", "new", language="de")


def test_a_model_and_a_list_are_read_at_a_url():
    write_fasttext("lid.bin", LANGUAGES, ["en", "de"])
    Path("domains").write_text("bad.test")
    write_jsonl(
        "a.jsonl", [{"text": text, "url": url} for text in LANGUAGES for url in ("bad.test", "good.test")]
    )
    with FileServer(".") as server:
        clean(
            "a.jsonl",
            language="de",
            language_model=f"{server.url}/lid.bin",
            block_urls=f"{server.url}/domains",
        )
    assert [each["reason"] for each in removed()] == ["block_urls", "language", "block_urls"]


@pytest.mark.slow
@pytest.mark.parametrize("texts", [["Die Boote fahren mit der Flut hinaus. " * 9], ["Too short."]])
def test_an_earlier_result_is_another_request_only_if_english_rules_may_have_shaped_it(second_release, texts):
    write_jsonl("a.jsonl", texts)
    second_release("task=clean", "dataset.path=a.jsonl", "filters=gopher_quality", "out=out")
    keys = {"filters": "gopher_quality"}
    if "Boote" in texts[0]:
        with pytest.raises(PrepError, match="To reuse it: assume_english=true"):
            clean("a.jsonl", **keys)
        keys["assume_english"] = True
    assert clean("a.jsonl", **keys).stats["documents"] == 0


def prose(seed, topic):
    rng = random.Random(seed)
    words = ["".join(rng.choices("bcdfghaeiou", k=6)) for _ in range(90)]
    sentences = (" ".join(words[at : at + 9]).capitalize() for at in range(0, 90, 9))
    return f"The {topic} of the {'. '.join(sentences)}."


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fineweb", "dclm"])
def test_a_recipe_runs_from_a_crawl_to_token_shards(recipe, cli):
    good = f"{prose(0, 'boats')} Write to ann@corp.com now."
    texts = [good, prose(1, "Boote"), f"{good} Thank you.", "The boats left.", prose(2, "boats spam")]
    Path("a.warc.gz").write_bytes(crawl(texts))
    write_fasttext("lid.bin", LANGUAGES, ["en", "de"])
    write_fasttext("quality.bin", {"boats": [1, 0], "spam": [0, 20]}, ["hq", "cc"])
    keys = [
        "steps.clean.dataset=a.warc.gz",
        "steps.clean.language_model=lid.bin",
        "steps.tokens.val_tokens=0",
    ]
    if recipe == "dclm":
        keys += ["steps.quality.annotate.quality.model=quality.bin", "steps.tokens.tokenizer=gpt2"]
    cli(f"experiment={recipe}_recipe", *keys, "out=o")
    assert [each["reason"][:6] for each in removed("o/clean")] == ["langua", "near_d", "gopher"]
    files = [
        Path("o/tokens", each["path"])
        for each in json.loads(next(Path("o/tokens").glob("*.prep.json")).read_text())["files"]
    ]
    [shard] = [path for path in files if path.suffix in (".ds", ".npy") and "train" in str(path)]
    expected = [good] if recipe == "dclm" else [good.replace("ann@corp.com", "email@example.com"), texts[4]]
    ids = np.load(shard) if recipe == "dclm" else np.fromfile(shard, "<u2")
    assert [each for each in ids.tolist() if each != 50256] == [
        i for text in expected for i in gpt2().encode(text)
    ]
