"""safetensors checkpoints: headers, shard plans, streams, quantisation and recipes. No torch."""
