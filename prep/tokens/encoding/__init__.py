"""Encodes the rows of a source, and exports an encoding for machines without a network."""
