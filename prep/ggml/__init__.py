"""GGUF files: headers, decoding, and tensors as f32bin or npy."""
