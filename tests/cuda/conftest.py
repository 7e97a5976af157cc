import pytest
import tensorflow as tf

from tests.cuda.device import emulated_library
from tf_flowext._src.native import cuda_library


@pytest.fixture
def raw(monkeypatch):
    """Lets the CPU play the GPU, and gives the emulated library's raw ops."""
    library = emulated_library()
    monkeypatch.setattr(cuda_library, "DEVICE", "CPU")
    monkeypatch.setattr(cuda_library, "_outcome", lambda: library)
    with tf.device("CPU:0"):
        yield library.ops
