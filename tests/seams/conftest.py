import pytest

from tests.seams import hiding


@pytest.fixture(autouse=True)
def fresh_lookups():
    hiding.forget_lookups()
    yield
    hiding.forget_lookups()
