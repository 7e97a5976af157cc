"""Two workers train a head in a custom loop. Run it only in a network namespace of its own."""

import json
import os
import subprocess
import sys

WORKERS = ["localhost:23451", "localhost:23452"]
BATCH = 12


def work(index, folder):
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": WORKERS}, "task": task})
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    import numpy as np

    from tests.keras import head_support as support

    with strategy.scope():
        made = make()
        made.optimizer.build(made.trainable_variables)
    head, network = made.head, made.backbone
    assert [tuple(shard.shape) for shard in head.trainable_variables] == [
        (12 - index, support.FEATURES)
    ]

    def step(x, y):
        with tf.GradientTape() as tape:
            losses = head(network(x), y, training=True)
            loss = tf.reduce_sum(losses) / BATCH + sum(network.losses) / len(WORKERS)
        gradients, rows = tape.gradient(loss, [made.trainable_variables, head.trainable_variables])
        head.apply_gradients(
            made.optimizer, rows, zip(gradients, made.trainable_variables, strict=True)
        )

    train = tf.function(lambda x, y: strategy.run(step, (x, y)), autograph=False)
    own = slice(0, 7) if index == 0 else slice(7, BATCH)
    for x, y in support.dataset(*support.batch(3 * BATCH)):
        train(x[own], y[own])
    np.savez(f"{folder}/{index}.npz", *support.values(made))
    tf.train.Checkpoint(head=head).write(f"{folder}/head{index}")
    # Neither may leave while the other still reads from it.
    strategy.reduce("SUM", strategy.run(lambda: tf.ones([])), None).numpy()


def make():
    import keras

    from tests.keras import head_support as support

    optimizer = keras.optimizers.SGD(0.1, 0.9, global_clipnorm=1.0)
    return support.model(optimizer, adaface_margin=0.3, adaface_momentum=0.5)


if __name__ == "__main__":
    folder, *index = sys.argv[1:]
    if index:
        work(int(index[0]), folder)
    else:
        command = [sys.executable, "-m", __spec__.name, folder]
        workers = [subprocess.Popen([*command, str(i)]) for i in range(len(WORKERS))]
        # The first failure ends the run, and the test then ends the other worker.
        sys.exit(any(os.wait()[1] for _ in workers))
