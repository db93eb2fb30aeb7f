import pytest

from prep.text.readers import json


@pytest.fixture(autouse=True)
def arrow_parses_few_rows_too(monkeypatch):
    """These tests' files are small, and are meant to reach the code that reads large ones."""
    monkeypatch.setattr(json, "_FEW_ROWS", 0)
