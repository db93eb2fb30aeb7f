"""Builds small artifacts, and calls inspect and verify in this process."""

import json
from pathlib import Path

import numpy as np

from prep.core.settings import parse_settings
from prep.engine.job import Job
from prep.tasks import inspect, verify
from tests.corpora import texts, tokenize, write_jsonl
from tests.safetensors_made import write


def ask(task, path, **keys):
    settings = parse_settings(task.TASK.settings, {"input": path, **keys})
    answer = task.answer(settings, Job(task.TASK.name, Path.cwd(), workers=2), None)
    json.dumps(answer.data, allow_nan=False)
    return answer


def described(path, **keys):
    return ask(inspect, path, **keys).data


def faults(path, **keys):
    answer = ask(verify, path, **keys)
    assert bool(answer.failure) == bool(answer.data["faults"])
    return [f"{Path(each['path']).name}: {each['fault']}" for each in answer.data["faults"]]


def token_artifact(out="out", **keys):
    if not Path("rows.jsonl").exists():
        write_jsonl("rows.jsonl", texts(60))
    return tokenize("rows.jsonl", out, val_tokens=50, val_every=5, **keys)


def floats(*shape, seed=0):
    return "F32", list(shape), np.random.default_rng(seed).standard_normal(shape, np.float32).tobytes()


def model(path="model.safetensors", seed=0):
    tensors = {f"model.layers.{n}.mlp.up_proj.weight": floats(8, 256, seed=n) for n in range(3)}
    return write(path, tensors | {"head": floats(4, seed=seed)}, {"format": "pt"})


def patch(path, at, data):
    content = bytearray(Path(path).read_bytes())
    at %= len(content)
    content[at : at + len(data)] = data
    Path(path).write_bytes(content)


def forget(folder):
    for path in Path(folder).rglob("*.prep.json"):
        path.unlink()
