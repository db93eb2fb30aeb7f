"""A probe text and vocabulary that reveal how a library classes a code point: letter, digit, space or symbol.

A real vocabulary reveals a word boundary only where it has a merge across it. This one has all such merges.
"""

PAIRS = [
    pair
    for neighbour in b"aA1.'"
    for pair in (
        *(bytes([neighbour, first]) for first in range(0xC2, 0xF5)),
        *(bytes([last, neighbour]) for last in range(0x80, 0xC0)),
    )
]
VOCABULARY = {token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *PAIRS])}

_HIDDEN = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
BYTE_OF_LETTER = dict(enumerate(_HIDDEN, 0x100))
"""Byte-level vocabularies write each unprintable byte as a letter from U+0100 on."""
_LETTER_OF_BYTE = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}


def probe(char: str) -> str:
    return f"a{char}a A{char}Aa1{char}1..{char}..a'{char}a"


def byte_level_name(token: bytes) -> str:
    """Return a token's name in a byte-level vocabulary."""
    return token.decode("latin-1").translate(_LETTER_OF_BYTE)
