import pytest

from tf_flowext._src.tensorrt import graphs, interpreter
from tf_flowext._src.tf_seams import tf_trt_segmenter


@pytest.fixture
def without_tf_trt(monkeypatch):
    """As on a TensorFlow after 2.17. The real second interpreter stays alive for other tests."""
    monkeypatch.setattr(tf_trt_segmenter, "is_built_in", lambda: False)
    monkeypatch.delenv(interpreter.VARIABLE, raising=False)
    monkeypatch.setattr(interpreter, "_server", None)
    yield
    interpreter.stop()


@pytest.fixture
def loaded(monkeypatch):
    """Every graph that has been made into a function to run."""
    seen, runner = [], graphs.runner
    monkeypatch.setattr(graphs, "runner", lambda *args: seen.append(args[0]) or runner(*args))
    return seen
