"""The variable that a head shows to Keras."""

import numpy as np
import pytest
import tensorflow as tf

from tests.keras.head_support import mirrored
from tests.support import assert_close
from tf_flowext._src import tf_seams

VALUE = np.arange(6, dtype=np.float32).reshape(3, 2)
READS = {
    "value": (lambda w: w.value(), VALUE),
    "read_value": (lambda w: w.read_value(), VALUE),
    "sparse_read": (lambda w: w.sparse_read([2]), VALUE[2:]),
    "gather_nd": (lambda w: w.gather_nd([[2, 1]]), [5]),
    "conversion": (tf.convert_to_tensor, VALUE),
    "operator": (lambda w: w * 2, VALUE * 2),
}


def weight(on_read=lambda: None):
    with tf.init_scope():
        return tf_seams.keras_weight(tf.constant(VALUE), "partial_fc/centers", on_read)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
@pytest.mark.parametrize("way", READS)
def test_each_read_is_reported(way, wrap):
    reads, (read, expected) = [], READS[way]
    watched = weight(lambda: reads.append(way))
    watched.assign(VALUE)
    assert not reads

    def run():
        return read(watched)

    assert_close(wrap(run)(), expected)
    assert reads == [way]


def test_no_scope_or_strategy_changes_it_and_nothing_is_traced_twice():
    made = []

    @tf.function(autograph=False)
    def build():
        with tf.name_scope("inner"):
            made.append(weight())

    with mirrored(2).scope(), tf.name_scope("outer"):
        made.append(weight())
        build()
    assert len(made) == 2
    for each in made:
        assert (each.name, each.path) == ("partial_fc/centers:0", "partial_fc/centers")
        assert each.trainable and not isinstance(each, tf.distribute.DistributedValues)
