"""Two workers call `fit` and save. Run it only in a network namespace of its own."""

import gc
import json
import os
import signal
import sys
from pathlib import Path

from tests import workers

EPOCHS, KILLED_IN = 3, 2


def make(**compiling):
    import keras

    from tests.keras import head_support as support

    options = {"adaface_margin": 0.3, "adaface_momentum": 0.5}
    made = support.model(
        keras.optimizers.SGD(0.1, 0.9), compiling={"metrics": ["accuracy"], **compiling}, **options
    )
    made.optimizer.build(made.trainable_variables)
    return made


def train(made, first_epoch=0, callbacks=()):
    """Trains to the end, and gives every figure that Keras reports. The last batch has one example."""
    import keras

    from tests.keras import head_support as support

    (x, y), losses = support.batch(37), []
    note = keras.callbacks.LambdaCallback(on_batch_end=lambda _, logs: losses.append(logs["loss"]))
    history = made.fit(
        support.dataset(x, y),
        epochs=EPOCHS,
        initial_epoch=first_epoch,
        validation_data=support.dataset(*support.batch(19, seed=1)),
        callbacks=[note, *callbacks],
        shuffle=False,
        verbose=0,
    ).history
    figures = {name: values[-1] for name, values in history.items()} | {"batch": float(losses[-1])}
    endless = support.dataset(x, y).unbatch().batch(12, drop_remainder=True).repeat()
    made.fit(endless, steps_per_epoch=2, shuffle=False, verbose=0)
    made.fit(x, y, batch_size=16, shuffle=False, verbose=0)
    figures["evaluated"] = made.evaluate(x, y, batch_size=16, verbose=0)[0]
    embeddings, head = made.predict(x, batch_size=16, verbose=0), made.head
    arrays = [
        embeddings,
        *support.values(made),
        head.cosines(embeddings),
        *head.top_k(embeddings, 3),
    ]
    head.imprint(embeddings[:2], [0, 22])
    return figures, [*arrays, head.with_classes(keep=[22, 0, 5]).centers.numpy()]


def fit(folder, strategy, index):
    import keras
    import numpy as np

    import tf_flowext.keras  # noqa: F401
    from tf_flowext._src.head import table

    table.BLOCK_BYTES, path = 120, folder / "last.keras"
    resumes = path.exists()
    with strategy.scope():
        made = keras.models.load_model(str(path)) if resumes else make()

    def end_batch(batch, logs):
        if index == 1 and not resumes and int(made.optimizer.iterations.numpy()) > 4 * KILLED_IN:
            os.kill(os.getpid(), signal.SIGKILL)

    saving = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: made.save(str(path)), on_batch_end=end_batch
    )
    figures, arrays = train(made, KILLED_IN if resumes else 0, [saving])
    (folder / f"{index}.json").write_text(json.dumps(figures))
    np.savez(folder / f"{index}.npz", *arrays)


def compiled(folder, strategy, index):
    import numpy as np

    from tests.keras import head_support as support

    with strategy.scope():
        made = make(jit_compile=True)
    support.fit(made, *support.batch(24))
    np.savez(folder / f"{index}.npz", *support.values(made))


def shuffled(folder, strategy, index):
    """Writes the examples that this worker saw in two epochs, or the error, for each kind of seed."""
    import keras
    import numpy as np
    import tensorflow as tf

    from tf_flowext.keras import PartialFC, PartialFCModel

    seen, found = [], {}

    class Noting(keras.layers.Layer):
        def call(self, x):
            tf.numpy_function(lambda x: seen.extend(x.argmax(1).tolist()), [x], [])
            return x

    with strategy.scope():
        backbone = keras.Sequential([keras.Input((24,)), Noting(), keras.layers.Dense(4)])
        made = PartialFCModel(backbone, PartialFC(24))
        made.compile("sgd")
    x, y = np.eye(24, dtype=np.float32), np.arange(24)
    for kind, seed, shuffle in [
        ("no seed", None, True),
        ("one seed", 0, True),
        ("two seeds", 5 + index, True),
        ("two seeds, in order", 5 + index, False),
    ]:
        if seed is not None:
            keras.utils.set_random_seed(seed)
        seen.clear()
        try:
            made.fit(x, y, 8, epochs=2, shuffle=shuffle, verbose=0)
            found[kind] = list(seen)
        except ValueError as error:
            found[kind] = str(error)
        assert tf.compat.v1.get_seed(None)[0] == seed
    (folder / f"{index}.json").write_text(json.dumps(found))


def memory(folder, strategy, index):
    import keras
    import numpy as np
    import tensorflow as tf

    from benchmarks.checkpoints import megabytes
    from tf_flowext.keras import PartialFC, PartialFCModel

    classes, features = 200_000, 512
    with strategy.scope():
        backbone = keras.Sequential([keras.Input((4,)), keras.layers.Dense(features)])
        made = PartialFCModel(backbone, PartialFC(classes, 0.01))
        made.compile(keras.optimizers.SGD(0.1, 0.9))
    made.train_on_batch(np.eye(4, dtype=np.float32), np.array([0, 1, classes - 2, classes - 1]))
    state, checkpoint, stem = made.head._state, tf.train.Checkpoint(made), str(folder / str(index))
    keys = state.replicas.of_each([int(state.first.key.numpy())])
    assert keys[0] == keys[1]
    # Zeros take no memory until they are written.
    state.slot_table("momentum").clear()
    own = state.first.centers.read_value()[-3:].numpy()
    extra = {"share": 4 * classes * features / 1e6}
    for name, write, read in [
        (".keras", made.save, made.load_weights),
        (".weights.h5", made.save_weights, made.load_weights),
        (".checkpoint", checkpoint.write, checkpoint.read),
    ]:
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        before = extra.setdefault("before", megabytes("VmRSS"))
        write(stem + name)
        made.head._state.table.clear()
        read(stem + name)
        extra[name] = megabytes("VmHWM") - before
        np.testing.assert_array_equal(state.first.centers.read_value()[-3:], own)
        for each in folder.glob(f"{index}{name}*"):
            each.unlink()
    del extra["before"]
    (folder / f"{index}.json").write_text(json.dumps(extra))


def work(folder, scenario):
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    scenarios = {"fit": fit, "compiled": compiled, "shuffled": shuffled, "memory": memory}
    scenarios[scenario](folder, strategy, strategy.cluster_resolver.task_id)
    # Neither may leave while the other still reads from it.
    strategy.reduce("SUM", strategy.run(lambda: tf.ones([])), None).numpy()


if __name__ == "__main__":
    if "TF_CONFIG" in os.environ:
        work(Path(sys.argv[1]), sys.argv[2])
    else:
        command = ["-m", __spec__.name, *sys.argv[1:]]
        if sys.argv[2] == "fit":
            first, second = (workers.start(index, *command) for index in range(2))
            assert second.wait() == -signal.SIGKILL
            assert first.wait(60) != 0
        workers.finish(*command)
