"""Tokenizers: finding them, their reference libraries, and the fast path."""
