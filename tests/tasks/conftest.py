import pytest

from prep.tokens.encoding.encoder import Encoder


@pytest.fixture
def encoded(monkeypatch):
    """Every text that reaches the encoder."""
    seen, encode = [], Encoder.encode

    def spy(self, batch):
        seen.extend(batch.to_pylist())
        return encode(self, batch)

    monkeypatch.setattr(Encoder, "encode", spy)
    return seen
