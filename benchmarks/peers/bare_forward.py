"""The bare batched forward pass: SAMPLES MODEL DEVICE DTYPE BATCH_TOKENS.

It runs prep's own batches through the model without its head, and keeps, copies and writes nothing.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModel

from prep.chat.trainers import DATA
from prep.inference.inputs import SampleDataset
from prep.inference.transformers_backend import WINDOW, prefix_groups, take_batch, windows

folder, name, device, dtype, budget = sys.argv[1:]
placement = {} if device == "cpu" else {"device_map": device}
model = AutoModel.from_pretrained(name, dtype=getattr(torch, dtype), **placement)
samples = SampleDataset([Path(folder) / DATA])
with torch.inference_mode():
    for window in windows(samples.rows(range(len(samples))), WINDOW):
        waiting = prefix_groups(window)
        while waiting:
            rows = [torch.from_numpy(group[0].ids) for group in take_batch(waiting, int(budget))]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            model(input_ids=ids.to(device), use_cache=False)
if device != "cpu":
    torch.cuda.synchronize(device)
