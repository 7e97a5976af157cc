"""The private side of Keras's `fit`. Nothing here imports Keras."""

from typing import Any

import tensorflow as tf

from tf_flowext._src.tf_seams.private import Name

# Keras 3 calls this hook. Under another name, its own ValueError about a `PerReplica` comes back.
_BUILD = Name("keras.Model._maybe_symbolic_build", "fit on several workers")


class BuildsFromOneReplica:
    """A mixin, listed before `keras.Model`, that builds a model from one replica's first batch.

    Keras 3 would average the replicas' batches, which fails among workers, and for uneven ones.
    """

    distribute_strategy: tf.distribute.Strategy

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        strategy = self.distribute_strategy
        if iterator is not None and strategy.num_replicas_in_sync > 1:
            for *_, batches in iterator.enumerate_epoch():
                iterator, data_batch = None, strategy.experimental_local_results(next(batches))[0]
                break
        _BUILD.require_of(super())(iterator=iterator, data_batch=data_batch)
