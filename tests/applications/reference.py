"""iResNet and MobileFaceNet in NumPy, channels first, with arcface_torch's state dict.

A pass draws each weight as it needs it, and leaves it in `state`.
"""

import numpy as np


class Network:
    def __init__(self, dtype=np.float32):
        self.state, self._dtype, self._random = {}, dtype, np.random.default_rng(0)

    def _draw(self, key, low, high, *shape):
        self.state[key] = self._random.uniform(low, high, shape).astype(self._dtype)
        return self.state[key].astype(np.float64)

    def conv(self, x, name, outputs, size, stride=1, groups=1, pad=None):
        size, inputs = np.broadcast_to(size, 2), x.shape[1] // groups
        limit = np.sqrt(3 / (inputs * size.prod()))
        kernel = self._draw(f"{name}.weight", -limit, limit, outputs, inputs, *size)
        x = np.pad(x, [(0, 0)] * 2 + [(size[0] // 2 if pad is None else pad,) * 2] * 2)
        windows = np.lib.stride_tricks.sliding_window_view(x, size, (2, 3))[
            :, :, ::stride, ::stride
        ]
        windows = windows.reshape(len(x), groups, inputs, *windows.shape[2:])
        kernel = kernel.reshape(groups, -1, inputs, *size)
        y = np.einsum("ngihwyx,goiyx->ngohw", windows, kernel, optimize=groups == 1)
        return y.reshape(len(x), outputs, *y.shape[3:])

    def norm(self, x, name):
        ranges = {"weight": (0.5, 1.5), "bias": (-0.2, 0.2), "running_mean": (-0.2, 0.2)}
        ranges["running_var"] = (0.5, 1.5)
        gamma, beta, mean, variance = (
            self._draw(f"{name}.{field}", *ends, x.shape[1]) for field, ends in ranges.items()
        )
        self.state[f"{name}.num_batches_tracked"] = np.array(7, np.int64)
        y = (np.moveaxis(x, 1, -1) - mean) / np.sqrt(variance + 1e-5) * gamma + beta
        return np.moveaxis(y, -1, 1)

    def prelu(self, x, name):
        return np.where(
            x > 0, x, x * self._draw(f"{name}.weight", 0, 0.5, x.shape[1])[:, None, None]
        )

    def dense(self, x, name, outputs, bias):
        x = x.reshape(len(x), -1)
        y = x @ self._draw(f"{name}.weight", -0.05, 0.05, outputs, x.shape[1]).T
        return y + self._draw(f"{name}.bias", -1, 1, outputs) if bias else y

    def r18(self, images, features):
        x = self.conv(_scaled(images), "conv1", 64, 3)
        x = self.prelu(self.norm(x, "bn1"), "prelu")
        for stage in range(1, 5):
            for block, stride in enumerate((2, 1)):
                p, width = f"layer{stage}.{block}.", 32 << stage
                y = self.norm(self.conv(self.norm(x, p + "bn1"), p + "conv1", width, 3), p + "bn2")
                y = self.conv(self.prelu(y, p + "prelu"), p + "conv2", width, 3, stride)
                if block == 0:
                    x = self.conv(x, p + "downsample.0", width, 1, 2)
                    x = self.norm(x, p + "downsample.1")
                x = x + self.norm(y, p + "bn3")
        return self.norm(self.dense(self.norm(x, "bn2"), "fc", features, True), "features")

    def mbf(self, images, features):
        def linear(x, p, *sizes):
            return self.norm(self.conv(x, p + ".layers.0", *sizes), p + ".layers.1")

        def full(x, p, *sizes):
            return self.prelu(linear(x, p, *sizes), p + ".layers.2")

        def unit(x, p, outputs, inner, stride):
            x = full(full(x, p + ".layers.0", inner, 1), p + ".layers.1", inner, 3, stride, inner)
            return linear(x, p + ".layers.2", outputs, 1)

        x = full(full(_scaled(images), "layers.0", 128, 3, 2), "layers.1", 128, 3, 1, 64)
        for at, width, inner, count in (2, 128, 128, 4), (4, 256, 256, 6), (6, 256, 512, 2):
            x = unit(x, f"layers.{at}", width, inner, 2)
            for index in range(count):
                x = x + unit(x, f"layers.{at + 1}.layers.{index}", width, width, 1)
        x = linear(full(x, "conv_sep", 512, 1), "features.layers.0", 512, x.shape[2:], 1, 512, 0)
        return self.norm(self.dense(x, "features.layers.2", features, False), "features.layers.3")


def _scaled(images):
    return (np.moveaxis(images, -1, 1).astype(np.float64) - 127.5) / 127.5
