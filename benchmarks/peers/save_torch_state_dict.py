"""The usual script: load every file, save with huggingface_hub, and sync as prep does."""

import os
import sys

from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file

out, shard_size, *files = sys.argv[1:]
state = {name: tensor for file in files for name, tensor in load_file(file).items()}
save_torch_state_dict(state, out, max_shard_size=int(shard_size))
os.sync()
