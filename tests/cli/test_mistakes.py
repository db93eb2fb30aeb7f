"""What a newcomer types before reading the manual."""

import os
import shlex
import subprocess
import sys

import pytest

from prep.cli.main import main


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


def test_help_into_a_closed_pipe_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run([sys.executable, "-m", "prep", "--help"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (0, b"")
