"""Tokenizers: finding one (`lookup`), its reference library, the faster `engines`, and documents (`encoder`)."""
