"""Encoders, the train/val cut and the token formats."""
