# Finds the identical tensors of two or more checkpoints by itself.
auto: true
