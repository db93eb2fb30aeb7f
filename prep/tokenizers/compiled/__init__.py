"""A `tokenizer.json` as a chain of numba kernels. `pipeline` runs the steps that `steps` reads from it."""
