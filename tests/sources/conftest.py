from functools import partial

import pytest

from streamiforest.sources import byte_stream
from tests.sources.reading import read_input


@pytest.fixture
def read(tmp_path):
    return partial(read_input, tmp_path)


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Input arrives a few bytes at a time, so that every boundary is crossed."""
    monkeypatch.setattr(byte_stream, "_READ_BYTES", 7)
    monkeypatch.setattr(byte_stream, "_HEAD_BYTES", 28)
    monkeypatch.setattr(byte_stream, "_CHUNK_BYTES", 7)
