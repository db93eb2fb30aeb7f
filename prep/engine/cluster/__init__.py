"""The executor of a Ray cluster. A driver keeps the journal, and workers exchange all bytes through the store."""
