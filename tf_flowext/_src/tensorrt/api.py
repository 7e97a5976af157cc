"""`analyze` and `convert`."""

import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_flowext._src.base import drafts
from tf_flowext._src.tensorrt import sources
from tf_flowext._src.tensorrt.conversion import Conversion
from tf_flowext._src.tensorrt.report import Report


def analyze(
    function_or_saved_model: Any,
    input_signature: Any = None,
    *,
    precision: str | None = None,
    dynamic_shape: bool | None = None,
    minimum_segment_size: int | None = None,
    signature_key: str | None = None,
) -> Report:
    """How TF-TRT partitions a graph. It builds no engine, so it needs no GPU.

    A setting that is None is the job's own, or else the default.

    Args:
        function_or_saved_model: A predict job, a function, a Keras model, or a SavedModel or its
            folder.
        input_signature: A `tf.TensorSpec` or an example array for each argument, if the function
            does not declare them.
        precision: `"FP32"`, the default, `"FP16"` or `"INT8"`.
        dynamic_shape: By default axis 0 is an implicit batch, which no engine may reshape or reduce.
        minimum_segment_size: The fewest nodes in an engine, by default 3.
        signature_key: Which of a SavedModel's signatures.

    Returns:
        A report whose mode is `"partitioned"`, or `"unavailable"` with the reason.
    """
    op = "tensorrt.analyze"
    source = sources.source_of(op, function_or_saved_model, input_signature, signature_key)
    settings = source.settings.changed(
        op,
        precision=precision,
        dynamic_shape=dynamic_shape,
        minimum_segment_size=minimum_segment_size,
    )
    return Conversion(source, settings, unbuilt="an analysis builds no engine").report()


class Converted:
    """What `convert` gives. Call it like the original, for tensors.

    When a variable of the original has changed, the next use converts again.
    """

    def __init__(self, source: sources.Source, conversion: Conversion) -> None:
        self._source, self._conversion, self._lock = source, conversion, threading.Lock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            raise RuntimeError(
                f"the converted {self._source.name} cannot be called inside a job or a graph, "
                "which would keep its weights as they are; save() it, and load that"
            )
        tensors = self._source.tensors(args, kwargs)
        with self._lock:
            outputs = self._conversion.run(tensors)
        return tf.nest.pack_sequence_as(self._source.results, list(outputs))

    @property
    def report(self) -> Report:
        """The mode, the engines and the rejected nodes."""
        with self._lock:
            return self._conversion.report()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a frozen SavedModel to a new or empty folder.

        It holds engines only if TensorRT is there. Otherwise it has stock ops, and runs anywhere.
        TF-TRT deletes the engines that it saves, so the next call builds them again.
        """
        op, last = "tensorrt.save", tf.saved_model.SAVED_MODEL_FILENAME_PB
        with self._lock, drafts.new_folder(op, Path(path), last) as work:
            self._conversion.save(op, os.fspath(work))


def convert(
    function_or_saved_model: Any,
    input_signature: Any = None,
    *,
    precision: str | None = None,
    dynamic_shape: bool | None = None,
    minimum_segment_size: int | None = None,
    signature_key: str | None = None,
    examples: Iterable[Any] | None = None,
    strict: bool | None = None,
) -> Converted:
    """Converts with TF-TRT. Where TensorRT cannot run, TensorFlow does, with one warning.

    The other arguments are those of `analyze`.

    Args:
        examples: Batches, each a tuple of arguments, a dict of them or a lone array. Engines are
            built for their shapes. INT8 needs them, and calibrates on those shaped like the first.
        strict: Raise `TensorRTError` instead of warning, also if there is no engine, and from a
            call in which an engine fails.
    """
    op = "tensorrt.convert"
    source = sources.source_of(op, function_or_saved_model, input_signature, signature_key)
    settings = source.settings.changed(
        op,
        precision=precision,
        dynamic_shape=dynamic_shape,
        minimum_segment_size=minimum_segment_size,
        strict=strict,
    )
    batches: list[list[tf.Tensor]] = []
    conversion = Conversion(source, settings, batches)
    for example in () if examples is None else examples:
        batches.append(conversion.inputs(_example(source, example)))
    if settings.precision == "INT8" and not batches:
        raise ValueError(f"{op}: INT8 needs examples to calibrate on, got {examples!r}")
    conversion.announce()
    return Converted(source, conversion)


def _example(source: sources.Source, batch: Any) -> list[tf.Tensor]:
    if isinstance(batch, Mapping) and batch.keys() == source.parameters.keys():
        return source.tensors((), batch)
    return source.tensors(batch if isinstance(batch, tuple) else (batch,), {})
