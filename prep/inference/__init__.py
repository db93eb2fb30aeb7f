"""Training data for speculative-decoding draft models: samples, and the target model's hidden states."""
