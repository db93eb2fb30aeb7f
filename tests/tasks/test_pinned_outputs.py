"""The bytes of every task's small job are pinned, so that no refactoring changes them unnoticed.

A change that is meant needs a correction or a new default. What a model computes has a tolerance, and so no pin.
"""

import json
from pathlib import Path

import pytest

from prep.cli.run import run_job
from tests.faults.jobs import FAULT_JOBS, line_of, make_inputs, request
from tests.faults.promises import Folder

PINS = Path(__file__).with_name("pinned_outputs.json")
SERVED = ["fp8_dynamic", "w8a8", "w4a16", "mxfp4a16"]
CASES = [
    *(job for job in FAULT_JOBS if job not in ("hidden_states", "evaluate", "convert:calibrated")),
    *(f"tokenize format={name}" for name in ("llmc", "npy", "megatron", "datatrove", "olmo")),
    "tokenize tokens=500 val_tokens=100",
    "clean dedup=exact",
    "samples shuffle=false",
    "sft pack=false",
    "sft trainer=megatron",
    *(f"sft trainer={name} pack=false" for name in ("axolotl", "olmo")),
    *(f"convert variants={name}" for name in ("fp16", "int8", "fp8")),
    *(f"convert:served variants={name}" for name in SERVED),
    *(f"convert:served variants={name} scale_search=false" for name in ("w4a16", "mxfp4a16", "nvfp4a16")),
]


def hashes_of(case, ranks):
    job, _, keys = case.partition(" ")
    make_inputs(job, "in", 0)
    words = dict(word.split("=", 1) for word in f"{line_of(job, 'in', 'out')} {keys}".split())
    line = " ".join(f"{name}={value}" for name, value in words.items())
    for rank in range(ranks):
        run_job(request(f"{line} layout.world_size={ranks} layout.rank={rank}"))
    files = sorted(Folder("out").files.items())
    # datatrove's metadata holds the tokenizer's absolute path.
    return {name: digest[:16] for name, digest in files if not name.endswith(".metadata")}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_the_bytes_are_the_pinned_ones(case, ranks):
    assert hashes_of(case, ranks) == json.loads(PINS.read_text())[case]
