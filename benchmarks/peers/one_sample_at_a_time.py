"""The usual script: SAMPLES MODEL OUT. One forward pass a row, then its checks and its file."""

import sys

import torch
from datasets import load_from_disk
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

samples, name, out = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
blocks = model.config.num_hidden_layers
with torch.inference_mode():
    for number, row in enumerate(load_from_disk(samples)):
        ids = row["input_ids"]
        layers = model(ids[None], output_hidden_states=True, use_cache=False).hidden_states
        states = torch.stack([layers[at][0] for at in (2, blocks // 2, blocks - 3, blocks)], dim=1)
        assert states.isfinite().all() and states.any(dim=2).any(dim=0).all()
        save_file({"token_ids": ids, "hidden_states": states}, f"{out}/hs_{number}.safetensors")
