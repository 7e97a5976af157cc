"""`fit` with its defaults on the emulated device. Keras 3 compiles what lies between the kernels."""

import keras
import numpy as np
import pytest

from tests import support
from tests.cuda.device import address_of
from tests.keras import head_support
from tf_flowext import margins, ops

pytestmark = [pytest.mark.usefixtures("raw"), pytest.mark.thorough]
HEADS = {
    "curricular": {"margin": margins.CurricularFace(), "label_smoothing": 0.1},
    "speakers": {"margin": margins.InterTopK(k=2), "sub_centers": 3, "interclass_threshold": 0.6},
}


@pytest.fixture
def updates(raw, monkeypatch):
    """The inputs of each CUDA update that was traced."""
    seen, update = [], raw.flowext_cuda_update_centers
    noted = lambda *inputs, **attributes: seen.append(inputs) or update(*inputs, **attributes)
    monkeypatch.setattr(raw, "flowext_cuda_update_centers", noted)
    return seen


def fit(model, **options):
    x, labels = head_support.batch(12)
    return model.fit(x, labels, batch_size=4, shuffle=False, verbose=0, **options).history["loss"]


@pytest.mark.parametrize("name", HEADS)
def test_a_margin_trains_as_on_the_composite_and_in_place(name, updates):
    def trained():
        model = head_support.model(keras.optimizers.Adam(0.01), sample_rate=0.5, **HEADS[name])
        return model, [fit(model), model.head.centers.numpy(), *model.backbone.get_weights()]

    with ops.implementation("tensorflow"):
        _, expected = trained()
    assert not updates
    model, results = trained()
    assert updates
    for actual, wanted in zip(results, expected, strict=True):
        support.assert_close(actual, wanted)
    (head,) = model._parts.states
    before = address_of(head.first.centers)
    for _ in range(3):
        fit(model)
        assert address_of(head.first.centers) == before


def test_bfloat16_centers_follow_steps_below_their_last_place(updates):
    optimizer = keras.optimizers.SGD(1e-6, weight_decay=500.0)
    model = head_support.model(optimizer, precision="fast", centers_dtype="bfloat16")
    before = model.head.centers.numpy().astype("d")
    fit(model, epochs=20)
    shrunk = np.mean(model.head.centers.numpy().astype("d") / before)
    assert updates and shrunk == pytest.approx((1 - 5e-4) ** 60, abs=5e-3)
