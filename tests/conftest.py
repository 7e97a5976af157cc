import contextlib
import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import hypothesis
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests import support
from tf_flowext._src.base import notices
from tf_flowext._src.native import library

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("TF_FLOWEXT_TEST_EXAMPLES", "30")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# Real devices for the sharding tests. This has to come before TensorFlow initialises.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)


@pytest.fixture(params=[*support.BUILDS, "tensorflow"])
def backend(request):
    """Runs a test on each instruction set that this machine has, and on the composites."""
    with contextlib.ExitStack() as stack:
        native = request.param != "tensorflow"
        stack.enter_context(flow.ops.implementation("native" if native else "tensorflow"))
        if native:
            stack.enter_context(library.require().using(request.param))
        yield request.param


@pytest.fixture(params=["native", "tensorflow"])
def implementation(request):
    with flow.ops.implementation(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def fresh_session():
    yield
    flow.enable_eager_execution(False)
    flow.clear_default_session()
    notices.warn_once.cache_clear()


@pytest.fixture(params=["lazy", "eager"])
def mode(request):
    """Runs a test's jobs as graphs, and op by op."""
    flow.enable_eager_execution(request.param == "eager")
    return request.param


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="add the slow checks")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """`quick(*ids)` keeps those cases of a test in every run, and marks the others thorough."""
    cases = yield
    if isinstance(cases, list) and cases and (quick := cases[0].get_closest_marker("quick")):
        ids = [case.callspec.id for case in cases]
        if unknown := sorted(set(quick.args) - set(ids)):
            raise ValueError(f"{cases[0].originalname} has no cases {unknown}, only {ids}")
        for case in cases:
            if case.callspec.id not in quick.args:
                case.add_marker("thorough")
    return cases


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


def pytest_collection_finish():
    # Tracing makes garbage quickly, and each collection would walk all of TensorFlow's modules.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def thorough(request):
    return request.config.getoption("--thorough")
