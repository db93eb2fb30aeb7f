"""Scores documents with models and functions, and stores the results as columns."""
