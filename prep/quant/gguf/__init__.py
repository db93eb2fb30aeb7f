"""Writes the GGUF variants of a checkpoint."""
