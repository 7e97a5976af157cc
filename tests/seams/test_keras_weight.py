"""The variable that a head shows to Keras."""

import numpy as np
import pytest
import tensorflow as tf

from tests.keras.head_support import mirrored
from tests.support import assert_close
from tf_flowext._src import tf_seams

VALUE = np.arange(6, dtype=np.float32).reshape(3, 2)


def weight():
    with tf.init_scope():
        return tf_seams.keras_weight(tf.constant(VALUE), "partial_fc/centers", "partial_fc/centers")


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_a_tape_reads_the_handle_of_a_source_and_of_no_other_variable(wrap):
    source, other = weight(), weight()

    def run():
        with tf.GradientTape() as tape:
            product = source * other
        before = source.handle_reads, other.handle_reads
        gradient = tape.gradient(product, source)
        assert source.handle_reads > before[0] and other.handle_reads == before[1]
        return gradient

    assert_close(wrap(run)(), VALUE)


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
