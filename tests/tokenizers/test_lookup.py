"""Finding a tokenizer, its delimiters and its version."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Tokenizer, processors

from prep import PrepError
from prep.core.settings import parse_settings
from prep.tokenizers.encoder import Encoder
from prep.tokenizers.lookup import TokenizerSettings, find_tokenizer
from tests import tokenizers_made as made
from tests.corpora import EOT, gpt2, tokenize, write_jsonl, written

BERT = "sentence-transformers/all-MiniLM-L6-v2"
FIND = """
import sys
from prep import PrepError
from prep.tokenizers.lookup import TokenizerSettings
for name in sys.argv[1:]:
    try:
        found = TokenizerSettings(name).find()
        print(found.eos, found.input.version)
    except PrepError as error:
        print(type(error).__name__, repr(str(error)))
assert not {"tokenizers", "tiktoken", "pyarrow", "gigatoken"} & set(sys.modules)
"""


def find(**keys):
    return parse_settings(TokenizerSettings, keys).find()


def test_gpt2_has_the_version_that_tiktoken_pins():
    versions = {find(**keys).input.version for keys in ({}, {"name": "r50k_base"}, {"eos": made.EOS})}
    assert versions == {"196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"}


def test_a_tokenizer_saved_again_keeps_its_version_and_another_delimiter_does_not():
    name = "FacebookAI/roberta-base"
    made.saved(Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")), "t", "</s>")
    found = [find(name=each) for each in (name, "t", "t/tokenizer.json")]
    assert len({each.input.version for each in found}) == 1
    assert found[1].input.path == found[2].loadable == os.path.abspath("t")
    others = [find(name="t", eos=0), find(name="t", bos=False)]
    assert len({each.input.version for each in [*found, *others]}) == 3


def test_bos_and_eos_enclose_each_document(tmp_path):
    encoder = Encoder(find(bos=True, eos="\n").load())
    documents = encoder.encode(pa.array(["a b", None, "", "c"], pa.large_string()))
    encode = gpt2().encode_ordinary
    assert documents.ids.tolist() == [EOT, *encode("a b"), 198, EOT, *encode("c"), 198]
    assert documents.lengths.tolist() == [4, 0, 0, 3]
    long = encoder.encode_long([b"a ", b"b"], tmp_path)
    with long.ids.file:
        assert np.array_equal(long.ids.read(), documents.ids[:4])


def family(specials, config, prefix=(), **files):
    """Save a small tokenizer with a model family's special tokens and configs, and return it."""
    tokenizer = Tokenizer.from_str(made.byte_level().to_str().replace(made.EOS, "<|reserved|>"))
    tokenizer.add_tokens([AddedToken(each.lstrip("~"), special=each[0] != "~") for each in specials.split()])
    if prefix:
        pairs = [(each, tokenizer.token_to_id(each)) for each in prefix]
        tokenizer.post_processor = processors.TemplateProcessing([*prefix, "$A"], special_tokens=pairs)
    made.saved(tokenizer, "t")
    Path("t/tokenizer_config.json").write_text(json.dumps(config))
    for name, stops in files.items():
        Path(f"t/{name}.json").write_text(
            json.dumps({"eos_token_id": list(map(tokenizer.token_to_id, stops))})
        )
    return tokenizer


DEEPSEEK = "<\uff5cend▁of▁sentence\uff5c>"
# A ~ marks an added token that is not special.
FAMILIES = {
    "Llama 3 Instruct": (
        "<|begin_of_text|> <|end_of_text|> <|eom_id|> <|eot_id|>",
        "<|eot_id|>",
        "<|end_of_text|>",
    ),
    "Llama 4": ("<|end_of_text|> <|eom|> <|eot|>", "<|eot|>", "<|end_of_text|>"),
    "Qwen, Phi-4": ("<|endoftext|> <|im_start|> <|im_end|>", "<|im_end|>", "<|endoftext|>"),
    "Gemma -it": ("<eos> <end_of_turn> ~</s>", "<eos>", "<eos>"),
    "a tuned Gemma": ("<eos> <end_of_turn> ~</s>", "<end_of_turn>", "<eos>"),
    "Mistral Instruct": ("<s> </s> [/INST]", "</s>", "</s>"),
    "Phi-3": ("~</s> <|endoftext|> <|end|>", "<|end|>", "<|endoftext|>"),
    "gpt-oss": ("<|endoftext|> <|return|> <|end|>", "<|return|>", "<|endoftext|>"),
    "Command R": ("<EOS_TOKEN> <|END_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>", "<EOS_TOKEN>"),
    "DeepSeek Coder": (f"{DEEPSEEK} <|EOT|>", "<|EOT|>", DEEPSEEK),
    "an unknown end of turn": ("<|endoftext|> <|user|>", "<|user|>", "<|endoftext|>"),
    "an unknown EOS alone": ("<stop>", "<stop>", "<stop>"),
    "an end of turn alone": ("<|im_end|>", "<|im_end|>", None),
    "two ends of text": ("</s> <|endoftext|> <|im_end|>", "<|im_end|>", None),
}


@pytest.mark.parametrize("specials, named, right", FAMILIES.values(), ids=FAMILIES)
def test_the_delimiter_is_an_end_of_text_and_never_an_end_of_turn(specials, named, right):
    tokenizer = family(specials, {"eos_token": named, "chat_template": f"{{{{ message }}}}{named}"})
    assert find(name="t", eos=named).eos == tokenizer.token_to_id(named)
    if right:
        assert find(name="t").eos == tokenizer.token_to_id(right)
    else:
        with pytest.raises(PrepError, match=r"tokenizer\.eos="):
            find(name="t")


@pytest.mark.parametrize("config", [{}, {"eos_token": "<|im_end|>"}])
def test_the_stop_tokens_choose_between_two_ends_of_text(config):
    tokenizer = family("</s> <|endoftext|> <|im_end|>", config, generation_config=["<|im_end|>", "</s>"])
    assert find(name="t").eos == tokenizer.token_to_id("</s>")


@pytest.mark.parametrize(
    "prefix, add, right",
    [
        (["<s>"], None, "<s>"),
        ([], True, "<s>"),
        ([], False, None),
        ([], None, None),
        (["</s>"], None, "</s>"),
    ],
)
def test_the_bos_is_the_one_that_the_tokenizer_adds(prefix, add, right):
    tokenizer = family("<s> </s>", {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": add}, prefix)
    assert find(name="t").bos == (right and tokenizer.token_to_id(right))
    assert find(name="t", bos=False).bos is None


def test_several_tokens_before_a_text_need_a_choice():
    family("[gMASK] <sop> <|endoftext|>", {"eos_token": "<|endoftext|>"}, ["[gMASK]", "<sop>"])
    with pytest.raises(PrepError, match=r"tokenizer\.bos=false"):
        find(name="t")
    assert find(name="t", bos=False).bos is None


@pytest.mark.parametrize(
    "name, keys, end",
    [
        ("FacebookAI/roberta-base", {}, []),
        ("google-t5/t5-small", {}, []),
        ("google-bert/bert-base-uncased", {"eos": "[SEP]"}, []),
        ("openai-community/gpt2", {}, [EOT]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {}, [0]),
    ],
)
def test_documents_are_what_the_real_tokenizer_gives_with_its_special_tokens(name, keys, end):
    reference, rows = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")), ["One text.", "Another"]
    keys = {"tokenizer": {"name": name, **keys}, "val_tokens": 0}
    first = tokenize(write_jsonl("in.jsonl", rows), **keys)
    assert written("out")["train"] == [each for row in rows for each in reference.encode(row).ids + end]
    os.remove("in.jsonl")
    assert tokenize("in.jsonl", **keys).created == first.created


def test_a_tokenizer_with_no_eos_asks_for_one_but_decodes():
    with pytest.raises(PrepError, match=r"tokenizer\.eos="):
        find(name=BERT)
    assert find(name=BERT, eos="[SEP]").eos == find(name=BERT, eos=["SEP"]).eos == 102
    assert find_tokenizer(BERT).load().decode([7592, 102]) == "hello [SEP]"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "cl100k"}, "cl100k_base"),
        ({"name": "no/tokenizer.json"}, "no tokenizer at"),
        ({"name": "slow"}, "save_pretrained"),
        ({"name": "slow/spiece.model"}, "save_pretrained"),
        ({"name": "slow/config.json"}, "no model"),
        ({"name": "cut.json"}, "not JSON"),
        ({"eos": 50257}, "0 to 50256"),
        ({"eos": "two words"}, "not a token"),
        ({"revision": "main"}, "hub id"),
    ],
)
def test_a_mistake_gets_an_error_with_the_remedy(keys, message):
    Path("slow").mkdir()
    for name, content in {"slow/spiece.model": "\n", "slow/config.json": "{}", "cut.json": '{"a'}.items():
        Path(name).write_text(content)
    with pytest.raises(PrepError, match=message):
        find(**keys)


class Hub(BaseHTTPRequestHandler):
    """A stand-in hub. Like a mirror, it gives a plain 404 for a missing file."""

    def do_HEAD(self):
        parts = urlsplit(self.path).path.split("/")
        repo, name = parts[2], parts[-1]
        body = self.server.files.get(name, "").encode() if repo == "good" else b""
        refusals = {"gated": (403, "GatedRepo"), "typo": (401, "RepoNotFound")}
        status, code = refusals.get(repo, (200 if body else 404, None))
        self.server.asked.append(self.path)
        self.send_response(status)
        headers = {"X-Repo-Commit": "a" * 40, "ETag": f'"{len(body)}"'} if body else {}
        for header in (headers | ({"X-Error-Code": code} if code else {})).items():
            self.send_header(*header)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def test_the_hub_is_queried_once_and_its_errors_are_explained(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        server.files = {
            "tokenizer.json": made.byte_level().to_str(),
            "config.json": json.dumps({"eos_token_id": 7}),
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        env = os.environ | {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}

        def run(*names, **more):
            command = [sys.executable, "-c", FIND, *names]
            return subprocess.check_output(command, env=env | more, text=True).splitlines()

        try:
            good, gated, typo, slow = run("org/good", "org/gated", "org/typo", "org/slow")
            server.asked.clear()
            assert run("org/good") == [good]
            again, unseen = run("org/good", "org/unseen", HF_HUB_OFFLINE="1")
        finally:
            server.shutdown()
    assert good.startswith("7 ") and again == good
    assert not [path for path in server.asked if "/org/" in path]
    assert "Accept its terms" in gated and "spelling" in typo and "save_pretrained" in slow
    assert unseen.startswith("InputUnavailable") and "HF_HUB_OFFLINE" in unseen
