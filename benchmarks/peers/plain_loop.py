"""The usual script: `datasets` streaming, tiktoken, one write a document."""

import sys

import datasets
import numpy as np
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from tiktoken_ext.openai_public import r50k_pat_str

folder, ranks, out = sys.argv[1:]
encoding = tiktoken.Encoding(
    "gpt2", pat_str=r50k_pat_str, mergeable_ranks=load_tiktoken_bpe(ranks), special_tokens={}
)
with open(f"{out}/train.bin", "wb") as file:
    for row in datasets.load_dataset(folder, split="train", streaming=True):
        file.write(np.array([*encoding.encode_ordinary(row["text"]), 50256], np.uint16))
