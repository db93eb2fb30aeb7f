"""The usual script, done right: `GGUFReader`, the package's decoders, and numpy's figures in float64."""

import struct
import sys

import gguf
import numpy as np

path, pattern, out = sys.argv[1:]
for tensor in gguf.GGUFReader(path).tensors:
    if pattern in tensor.name:
        values = gguf.quants.dequantize(tensor.data, tensor.tensor_type).reshape(-1, tensor.shape[0])
        with open(f"{out}/{tensor.name.replace('.', '_')}.f32bin", "wb") as file:
            file.write(struct.pack("<2q", *values.shape))
            values.tofile(file)
        moments = values.mean(dtype=np.float64), values.std(dtype=np.float64)
        print(tensor.name, *moments, values.min(), values.max(), np.count_nonzero(~np.isfinite(values)))
