"""`hidden_states` against `vllm serve`, with the transformers back end as the reference."""

import shlex
from pathlib import Path

import pytest

import prep
from prep.inference.payload import Payload, distance
from tests.corpora import write_jsonl
from tests.inspection.made import faults
from tests.real_vllm.serving import SMOL, served
from tests.vllm_server import printed_command

pytestmark = pytest.mark.vllm

TURNS = [
    (
        "Why is the sky blue?",
        "Air scatters short waves more than long ones, so blue light comes from all sides.",
    ),
    ("Name a river in Egypt.", "The Nile flows north through Egypt into the Mediterranean Sea. " * 24),
    ("What is a prime?", "A whole number above one whose only divisors are one and itself."),
]
ROWS = 2 * len(TURNS)
# The cache of prefixes is on by default. These also split each long row into several steps.
CHUNKED = "--max-num-batched-tokens", "128", "--max-num-seqs", "8"


@pytest.fixture(autouse=True)
def samples(own_folder):
    chats = [
        [
            {"role": role, "content": text}
            for turn in order
            for role, text in zip(["user", "assistant"], turn, strict=True)
        ]
        for order in (TURNS, TURNS[::-1])
    ]
    write_jsonl("chats.jsonl", [{"messages": chat} for chat in chats])
    prep.run("samples", dataset={"path": "chats.jsonl"}, model=SMOL, out="samples", tracking="none")


def serve(*flags, named=True, edit=("", ""), **keys):
    words = shlex.split(printed_command(input="samples", out="out", **keys).replace(*edit))[2:]
    if not named:
        at = words.index("--served-model-name")
        del words[at : at + 2]
    return served(*words, *flags)


def states(url, out="out", layers=(), **keys):
    backend = {"name": "vllm", "url": url, "layers": list(layers), "retries": 0}
    return prep.run("hidden_states", input="samples", out=out, backend=backend, tracking="none", **keys)[0]


def assert_as_transformers(out):
    prep.run("hidden_states", input="samples", out="exact", dtype="float32", device="cpu", tracking="none")
    pairs = (
        [Payload.open(Path(each, f"hs_{row}.safetensors")) for each in ("exact", out)] for row in range(ROWS)
    )
    errors = [distance(*pair) for pair in pairs]
    print(f"at most {max(errors):.1%} from float32")
    assert max(errors) < 0.04 and faults(out) == []


def test_the_printed_command_gives_the_states_of_transformers_and_a_restart_is_checked():
    with serve() as url:
        states(url, max_samples=2)
        with pytest.raises(prep.PrepError, match="started for another model, version, dtype or layers"):
            prep.run(
                "hidden_states",
                input="samples",
                layers=[3, 10, 20],
                out="other",
                backend={"name": "vllm", "url": url},
                tracking="none",
            )
    # The name is kept, so only vLLM's fingerprint shows the change.
    with (
        serve(edit=("[2, 15, 27, ", "[3, 10, 20, ")) as url,
        pytest.raises(prep.PrepError, match="do not agree"),
    ):
        states(url)
    assert len(list(Path("out").glob("hs_*"))) == 2
    with serve(*CHUNKED) as url:
        states(url)
        states(url, "chunked")
    assert_as_transformers("out")
    assert_as_transformers("chunked")
    assert not list(Path("vllm_staging").iterdir())


def test_a_server_with_other_layers_is_refused_and_what_the_last_release_made_of_it_is_reported(
    second_release,
):
    Path("samples/samples.prep.json").unlink()  # that release cannot read it
    with serve(named=False, model=SMOL, layers=[3, 10, 20]) as url:
        with pytest.raises(prep.PrepError, match="its layers are unknown"):
            states(url, model=SMOL)
        with pytest.raises(prep.PrepError, match=r"the job needs \[2, 15, 27, 30\]"):
            states(url, model=SMOL, layers=[3, 10, 20])
        second_release(
            "task=hidden_states",
            "input=samples",
            f"model={SMOL}",
            "backend=vllm",
            f"backend.url={url}",
            "out=old",
        )
    assert "layers of its vLLM server" in "".join(faults("old"))
    with pytest.raises(prep.PrepError, match=r"differs from its file by [5-9]\d%"):
        prep.run("hidden_states", input="samples", model=SMOL, out="old", device="cpu", tracking="none")
