import pytest

from emberstore.format.exchange import lines, source, word2vec


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def small_chunks(monkeypatch):
    """Make a file of a few rows span many chunks."""
    for module in (lines, source, word2vec):
        monkeypatch.setattr(module, "CHUNK_BYTES", 61)
