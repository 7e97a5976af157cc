"""`flow.FunctionConfig`: checks a job's settings, and stores them in its `Options`."""

import copy
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_flowext._src.base import arguments, coverage
from tf_flowext._src.jobs.core import scopes
from tf_flowext._src.jobs.core.options import Options
from tf_flowext._src.storage import initializers


class _Settings:
    """A group of options, each set by a call. Any other attribute is an error, or does nothing."""

    _path = "FunctionConfig"
    options: Options

    def __init__(self, options: Options) -> None:
        vars(self)["options"] = options

    def __getattr__(self, name: str) -> Any:
        return coverage.look_up(self._path, name, dir(type(self)))

    def __setattr__(self, name: str, value: Any) -> None:
        getattr(self, name)
        raise AttributeError(f"{self._path}: set an option by calling it: {name}({value!r})")


class TrainSettings(_Settings):
    """`FunctionConfig.train`: gradient accumulation, and the older form of `flow.optimizer`."""

    _path = "FunctionConfig.train"

    def primary_lr(self, value: float) -> None:
        """The learning rate, for the losses given to `flow.losses.add_loss`."""
        self.options.train["primary_lr"] = arguments.number(
            self._path, "primary_lr", value, "[0, inf)"
        )

    def secondary_lr(self, value: float) -> None:
        """The learning rate of variables whose `model_name` is `"bias"`."""
        rate = arguments.number(self._path, "secondary_lr", value, "[0, inf)")
        self.options.train["secondary_lr"] = rate

    def model_update_conf(self, value: Mapping[str, Any]) -> None:
        """The optimizer, schedule, clipping and decay, such as `{"momentum_conf": {"beta": 0.9}}`."""
        if not isinstance(value, Mapping):
            raise TypeError(f"{self._path}: model_update_conf takes a dict, got {value!r}")
        self.options.train["model_update_conf"] = copy.deepcopy(dict(value))

    def loss_scale_factor(self, value: float) -> None:
        """A static loss scale."""
        factor = arguments.number(self._path, "loss_scale_factor", value, "(0, inf)")
        self.options.train["loss_scale_factor"] = factor

    def num_gradient_accumulation_steps(self, value: int) -> None:
        """One call runs the job this many times, and makes one update from the mean gradient.

        The job must make its own data. Its results are the runs' results joined along axis 0.
        """
        name = "num_gradient_accumulation_steps"
        self.options.accumulation_steps = arguments.integer(self._path, name, value, minimum=1)


class QatSettings(_Settings):
    """`FunctionConfig.qat`, which acts with `enable_qat`."""

    _path = "FunctionConfig.qat"

    def per_channel_weight_quantization(self, value: bool = True) -> None:
        """Gives each output channel of a weight a scale of its own."""
        self._set(per_channel_weights=bool(value))

    def symmetric(self, value: bool = True) -> None:
        """Whether the range is symmetric about 0, the default, or has a zero point."""
        self._set(symmetric=bool(value))

    def moving_min_max_momentum(self, value: float) -> None:
        """How much of an activation's observed range a step keeps."""
        self._set(momentum=arguments.number(self._path, "moving_min_max_momentum", value, "[0, 1]"))

    def moving_min_max_stop_update_after_iters(self, value: int) -> None:
        """The step after which the observed ranges stay as they are."""
        name = "moving_min_max_stop_update_after_iters"
        self._set(stop_update_after=arguments.integer(self._path, name, value, minimum=0))

    def target_backend(self, value: str) -> None:
        """`""`, `"cambricon"`, or `"tensorrt"`, which OneFlow spells `"tensorrt7"`."""
        backends = ("", "tensorrt", "tensorrt7", "cambricon")
        chosen = arguments.choice(self._path, "target_backend", value, backends)
        self._set(target_backend=chosen.removesuffix("7"))

    def _set(self, **changes: Any) -> None:
        self.options.qat = dataclasses.replace(self.options.qat, **changes)


class TensorRTSettings(_Settings):
    """`FunctionConfig.tensorrt`, which acts with `use_tensorrt`."""

    _path = "FunctionConfig.tensorrt"

    def use_fp16(self, value: bool = True) -> None:
        """Lets the engines compute in float16."""
        self._set(fp16=bool(value))

    def use_int8(self, value: bool = True) -> None:
        """Lets the engines compute in INT8, once the job is calibrated."""
        self._set(int8=bool(value))

    def int8_calibration(self, value: str | os.PathLike[str]) -> None:
        """A folder from `flow.tensorrt.write_int8_calibration`, to calibrate on at the start."""
        if not isinstance(value, str | os.PathLike):
            raise TypeError(f"{self._path}: int8_calibration takes a folder, got {value!r}")
        self._set(calibration=os.fspath(value))

    def use_dynamic_shape(self, value: bool = True) -> None:
        """Has TF-TRT treat axis 0 like any other, rather than as an implicit batch."""
        self._change(dynamic_shape=bool(value))

    def minimum_segment_size(self, value: int) -> None:
        """The fewest nodes in an engine. The default is 3."""
        self._change(minimum_segment_size=value)

    def strict(self, value: bool = True) -> None:
        """A call in which TensorRT does not run raises `TensorRTError`, rather than warning."""
        self._change(strict=bool(value))

    def _change(self, **changes: Any) -> None:
        self._set(others=self.options.tensorrt.others.changed(self._path, **changes))

    def _set(self, **changes: Any) -> None:
        self.options.tensorrt = dataclasses.replace(self.options.tensorrt, **changes)


class FunctionConfig(_Settings):
    """The settings of a job. `global_function` takes a copy, so one config can serve several."""

    def __init__(self) -> None:
        super().__init__(Options())

    def __copy__(self) -> "FunctionConfig":
        duplicate = FunctionConfig()
        vars(duplicate)["options"] = self.options.copy()
        return duplicate

    @property
    def train(self) -> TrainSettings:
        """The training settings."""
        return TrainSettings(self.options)

    @property
    def qat(self) -> QatSettings:
        """The settings of quantisation-aware training."""
        return QatSettings(self.options)

    @property
    def tensorrt(self) -> TensorRTSettings:
        """The settings of TF-TRT."""
        return TensorRTSettings(self.options)

    def default_data_type(self, value: tf.DType) -> None:
        """The dtype of variables and constants that are given `dtype=None`."""
        self.options.dtype = arguments.dtype("default_data_type", value)

    def default_initializer_conf(self, value: Any) -> None:
        """The initializer of variables that are given none, or its dictionary form."""
        op = "default_initializer_conf"
        if isinstance(value, Mapping):
            value = initializers.from_conf(op, value)
        if not isinstance(value, initializers.Initializer) and not callable(value):
            raise TypeError(f"{op}: pass an initializer, got {value!r}")
        self.options.initializer = value

    def default_logical_view(self, value: scopes.ViewScope) -> None:
        """`flow.scope.consistent_view()`, the default, or `flow.scope.mirrored_view()`."""
        if not isinstance(value, scopes.ViewScope):
            raise TypeError(f"default_logical_view: pass a flow.scope.*_view(), got {value!r}")
        self.options.is_mirrored = value.is_mirrored

    default_distribute_strategy = default_logical_view

    def default_placement_scope(self, value: scopes.PlacementScope) -> None:
        """A `flow.scope.placement(...)` for the job's inputs and for ops outside any other."""
        if not isinstance(value, scopes.PlacementScope):
            raise TypeError(
                f"default_placement_scope: pass a flow.scope.placement(), got {value!r}"
            )
        self.options.placement = value.request

    def enable_auto_mixed_precision(self, value: bool = True) -> None:
        """Computes matrix products and convolutions, and the safe ops after them, in float16.

        Variables and blobs stay float32. Use it with a loss scale. On a CPU it is slower.
        """
        self.options.mixed_precision = bool(value)

    def all_reduce_fp16(self, value: bool = True) -> None:
        """Sums dense float32 gradients across devices in float16, which halves their traffic.

        Each is scaled to fit first, so the error is relative to its largest element.
        """
        self.options.sums_in_half = bool(value)

    def cudnn_conv_use_deterministic_algo_only(self, value: bool = True) -> None:
        """Runs each step under TensorFlow's op determinism, so that a GPU repeats its results.

        That covers all the step's ops, and any that another thread runs at the same time.
        """
        self.options.is_deterministic = bool(value)

    def indexed_slices_optimizer_conf(self, value: Mapping[str, Any]) -> None:
        """Updates only the gathered rows of `{"include_op_names": {"op_name": [variables]}}`."""
        op = "indexed_slices_optimizer_conf"

        def names(op_name: Any) -> tuple[str, ...]:
            if not arguments.is_sequence(op_name) or not all(isinstance(x, str) for x in op_name):
                raise TypeError(f"{op}: op_name must list variables' names, got {op_name!r}")
            return tuple(op_name)

        def conf(include_op_names: Any, enable: bool = True) -> tuple[str, ...]:
            found = arguments.call_with_fields(op, "include_op_names", names, include_op_names)
            return found if enable else ()

        self.options.row_wise = arguments.call_with_fields(op, "its argument", conf, value)

    def enable_fuse_head(self, value: bool = True) -> None:
        """Whether a margin-softmax head that the job spells out may run on the fused kernel.

        It may by default. `job.explain()` says whether it does.
        """
        self.options.fuses_head = bool(value)

    def use_xla_jit(self, value: bool = True) -> None:
        """Compiles the job with XLA, for each device apart. What it cannot compile still runs."""
        self.options.xla = bool(value)

    def use_tensorrt(self, value: bool = True) -> None:
        """Runs a predict job through TF-TRT. `job.explain()` says whether TensorRT takes part."""
        self.tensorrt._set(enabled=bool(value))

    def enable_qat(self, value: bool = True) -> None:
        """Inserts fake quantisation around convolutions and matrix products."""
        self.qat._set(enabled=bool(value))

    enable_quantization_aware_training = enable_qat
