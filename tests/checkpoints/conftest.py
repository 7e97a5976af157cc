import pytest

from tf_flowext._src.storage import chunks


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes small tensors take the path of large ones."""
    monkeypatch.setattr(chunks, "BYTES_AT_ONCE", 48)
