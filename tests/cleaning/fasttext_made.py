"""Writes small fastText models, whose predictions can be worked out by hand."""

import struct
from pathlib import Path

import numpy as np


def write_fasttext(path, words, labels, loss=3, model=3):
    """Write a model without n-grams. `words` gives each word's row, which is its logit for each label."""
    dim, entries = len(labels), [(word, 0) for word in words] + [(f"__label__{each}", 1) for each in labels]
    data = struct.pack("<2i12id", 793712314, 12, dim, 5, 5, 1, 5, 1, loss, model, 0, 0, 0, 100, 1e-4)
    data += struct.pack("<3i2q", len(entries), len(words), dim, 100, -1)
    data += b"".join(word.encode() + struct.pack("<xqb", 1, kind) for word, kind in entries)
    for matrix in np.array(list(words.values()), "<f4"), np.eye(dim, dtype="<f4"):
        data += struct.pack("<?2q", False, *matrix.shape) + matrix.tobytes()
    Path(path).write_bytes(data)
    return str(path)


def probabilities(text, words):
    logits = np.mean([words[word] for word in text.split() if word in words], axis=0)
    return np.exp(logits) / np.exp(logits).sum() + 1e-5
