"""gigatoken file by file, with an EOT and a write: no hash, sync, resume or stats."""

import sys
from pathlib import Path

import gigatoken
import numpy as np

folder, ranks, out = map(Path, sys.argv[1:])
tokenizer = gigatoken.Tokenizer.from_tiktoken(ranks, "gpt2", {})
with open(out / "train.bin", "wb") as file:
    for path in sorted(folder.glob("*.parquet")):
        encoded = tokenizer.encode_files(gigatoken.ParquetFileSource([path])).layout
        file.write(np.insert(encoded.content.data.astype(np.uint16), encoded.offsets.data[1:], 50256))
