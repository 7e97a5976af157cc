"""The base class of TF-TRT integration tests. Its hooks have the names of TensorFlow's own."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from absl.testing import absltest

from tf_flowext._src.tensorrt import harness_params, interpreter
from tf_flowext._src.tensorrt.conversion import Conversion
from tf_flowext._src.tensorrt.harness_params import (
    PRECISION_MODES,
    ConversionParams,
    RunParams,
    Subject,
    TfTrtIntegrationTestParams,
)
from tf_flowext._src.tensorrt.report import Report
from tf_flowext._src.tensorrt.settings import Settings
from tf_flowext._src.tf_seams import tf_trt
from tf_flowext._src.tf_seams.tf_trt_segmenter import STRUCTURAL

Shapes = Sequence[Sequence[int]]
Masks = Sequence[Sequence[bool]]


class TrtIntegrationTest(absltest.TestCase):
    """A subclass that defines `GetParams` gets two tests for each of twelve cases.

    The cases are FP32, FP16 and INT8, with an implicit batch or dynamic shapes, with and without
    XLA for the ops between the engines. Both tests check the engines' count and members, and the
    outputs' shapes and values. `testPartition_*` runs the segments on TensorFlow. `testEngines_*`
    runs them on TensorRT and forbids falling back, so it skips without a GPU.
    """

    input_name = "input"
    output_name = "output"
    precision_modes = PRECISION_MODES
    trt_incompatible_op = staticmethod(tf.math.erfc)
    trt_incompatible_binary_op = staticmethod(tf.math.igamma)
    _simplify = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.GetParams is TrtIntegrationTest.GetParams:
            return
        either = (False, True)
        for precision, dynamic, xla in itertools.product(PRECISION_MODES, either, either):
            name = f"{precision}_{'DynamicShape' if dynamic else 'ImplicitBatch'}{'_Xla' * xla}"
            run_params = RunParams(precision, dynamic, xla, precision == "INT8", name)
            for kind in ("Partition", "Engines"):
                if not hasattr(cls, method := f"test{kind}_{name}"):
                    setattr(cls, method, _test(method, run_params, kind == "Engines"))

    def GetParams(self) -> TfTrtIntegrationTestParams:
        """The graph and its shapes, usually from `BuildParams`."""
        raise NotImplementedError(f"{type(self).__name__} must define GetParams")

    def BuildParams(
        self, graph_fn: Callable[..., Any], dtype: Any, input_shapes: Shapes, output_shapes: Shapes
    ) -> TfTrtIntegrationTestParams:
        """For inputs of one dtype, whose axis 0 the graph sees as of unknown size."""
        masks = [
            [[axis > 0 for axis in range(len(shape))] for shape in shapes]
            for shapes in (input_shapes, output_shapes)
        ]
        return self.BuildParamsWithMask(
            graph_fn, dtype, input_shapes, output_shapes, masks[0], masks[1]
        )

    def BuildParamsWithMask(
        self,
        graph_fn: Callable[..., Any],
        dtype: Any,
        input_shapes: Shapes,
        output_shapes: Shapes,
        input_mask: Masks,
        output_mask: Masks,
        extra_inputs: Sequence[Shapes] = (),
        extra_outputs: Sequence[Shapes] = (),
    ) -> TfTrtIntegrationTestParams:
        """The graph knows the sizes that a mask has as True. The extra shapes are further runs."""

        def specs(kind: str, shapes: Shapes, masks: Masks) -> list[tf.TensorSpec]:
            if [*map(len, shapes)] != [*map(len, masks)]:
                raise ValueError(f"{kind}_mask must match the shapes {shapes}, got {masks}")
            known = [
                [size if is_known else None for size, is_known in zip(*pair, strict=True)]
                for pair in zip(shapes, masks, strict=True)
            ]
            return [tf.TensorSpec(shape, dtype, f"{kind}_{i}") for i, shape in enumerate(known)]

        return TfTrtIntegrationTestParams(
            graph_fn,
            specs("input", input_shapes, input_mask),
            specs("output", output_shapes, output_mask),
            [input_shapes, *extra_inputs],
            [output_shapes, *extra_outputs],
        )

    def ExpectedEnginesToBuild(self, run_params: RunParams) -> Any:
        """A count, a list of names, or a dict from each name to nodes that the engine must hold.

        Names only count engines, since TF-TRT numbers them as it likes.
        """
        for expected in (self._params.expected_engines, self._params.num_expected_engines):
            if expected is not None:
                return expected
        raise NotImplementedError(f"{type(self).__name__} must define ExpectedEnginesToBuild")

    def ExpectedOutputs(self, run_params: RunParams, inputs: list[np.ndarray]) -> Sequence[Any]:
        """An array for each output. By default, what the graph gives unconverted."""
        return self._subject.source.function(*map(tf.constant, inputs))

    def ExpectedAbsoluteTolerance(self, run_params: RunParams) -> float:
        """As for `numpy.allclose`."""
        default = {"FP32": 1e-5, "FP16": 2e-2, "INT8": 0.3}[run_params.precision_mode]
        return default if self._params.allclose_atol is None else self._params.allclose_atol

    def ExpectedRelativeTolerance(self, run_params: RunParams) -> float:
        """As for `numpy.allclose`."""
        default = {"FP32": 1e-5, "FP16": 1e-2, "INT8": 0.1}[run_params.precision_mode]
        return default if self._params.allclose_rtol is None else self._params.allclose_rtol

    def ShouldRunTest(self, run_params: RunParams) -> bool | tuple[bool, str]:
        """Whether to run a case, alone or with the reason for skipping it."""
        return True, ""

    def GetConversionParams(self, run_params: RunParams) -> Any:
        """Override it with `super().GetConversionParams(run_params)._replace(...)`."""
        return ConversionParams(
            run_params.precision_mode, use_calibration=run_params.use_calibration
        )

    def DisableNonTrtOptimizers(self) -> None:
        """Gives TF-TRT the graph as it is written, unpruned and unfolded. Call it in `setUp`."""
        self._simplify = False

    def CheckReport(self, run_params: RunParams, report: Report) -> None:
        """A place for further assertions, such as on the rejected nodes."""

    def RunTest(self, run_params: RunParams, with_engines: bool = False) -> None:
        """One case."""
        verdict = self.ShouldRunTest(run_params)
        should_run, why = verdict if isinstance(verdict, tuple | list) else (verdict, "")
        if not should_run:
            self.skipTest(why or "ShouldRunTest leaves this case out")
        if with_engines and (missing := tf_trt.missing_for_engines()):
            self.skipTest(f"TensorRT cannot run: {missing}")
        if missing := interpreter.missing_for_segments():
            self.skipTest(f"TF-TRT cannot partition: {missing}")
        subject, chosen = self._subject, self.GetConversionParams(run_params)
        settings = Settings(simplify=self._simplify, xla=run_params.xla).changed(
            "GetConversionParams",
            precision=chosen.precision_mode,
            minimum_segment_size=chosen.minimum_segment_size,
            dynamic_shape=run_params.dynamic_shape,
            strict=with_engines,
        )
        unbuilt = None if with_engines else "this test checks the partition"
        with _exact_float32():
            conversion = Conversion(subject.source, settings, subject.batches, unbuilt=unbuilt)
            report = conversion.report()
            if report.mode == "unavailable":
                self.fail(report.summary())
            self._check_engines(self.ExpectedEnginesToBuild(run_params), report)
            if with_engines and report.engines and report.mode != "engines":
                self.fail(report.summary())
            self.CheckReport(run_params, report)
            for batch, shapes in zip(subject.batches, subject.output_shapes, strict=True):
                expected = self.ExpectedOutputs(run_params, [x.numpy() for x in batch])
                # The first run may build an engine, and the second must find it.
                for _ in range(2):
                    self._check_outputs(
                        run_params, conversion.run_as(report, batch), expected, shapes
                    )

    @functools.cached_property
    def _params(self) -> TfTrtIntegrationTestParams:
        return self.GetParams()

    @functools.cached_property
    def _subject(self) -> Subject:
        return harness_params.subject_of(type(self).__name__, self._params, self.output_name)

    def _check_engines(self, expected: Any, report: Report) -> None:
        if isinstance(expected, str):
            raise TypeError(f"ExpectedEnginesToBuild must return a list of names, got {expected!r}")
        count = expected if isinstance(expected, int) else len(expected)
        if count != len(report.engines):
            self.fail(f"expected {count} engines, got {len(report.engines)}\n\n{report}")
        if not isinstance(expected, Mapping):
            return
        written = self._subject.source.function.graph.get_operations()
        homes: dict[str, str | None] = {each.node: None for each in report.rejected}
        homes |= {node: engine.name for engine in report.engines for node in engine.nodes}
        taken: dict[str | None, str] = {}
        for engine, names in expected.items():
            found: dict[str, str | None] = {}
            for name in names:
                inside = {node: home for node, home in homes.items() if _is_called(node, name)}
                # Grappler may have folded it away.
                if not inside and not any(_is_called(op.name, name) for op in written):
                    known = [op.name for op in written if op.type not in STRUCTURAL]
                    self.fail(f"{engine} should hold {name!r}, but the graph has only {known}")
                found |= {name: homes[name]} if name in homes else inside
            places = set(found.values())
            if None in places or len(places) > 1:
                self.fail(f"the nodes of {engine} are not in one engine: {found}\n\n{report}")
            for place in places:
                if taken.setdefault(place, engine) != engine:
                    self.fail(f"the nodes of {taken[place]} and {engine} share {place}\n\n{report}")

    def _check_outputs(
        self, run_params: RunParams, outputs: Sequence[tf.Tensor], expected: Any, shapes: Shapes
    ) -> None:
        self.assertEqual([tuple(x.shape) for x in outputs], shapes, "the outputs' shapes differ")
        self.assertEqual([np.shape(x) for x in expected], shapes, "the expected shapes differ")
        for index, pair in enumerate(zip(outputs, expected, strict=True)):
            message = f"output {index} has wrong values"
            if not pair[0].dtype.is_floating:
                np.testing.assert_array_equal(*pair, err_msg=message)
                continue
            actual, wanted = (np.asarray(x).astype(np.float64) for x in pair)
            np.testing.assert_allclose(
                actual,
                wanted,
                rtol=self.ExpectedRelativeTolerance(run_params),
                atol=self.ExpectedAbsoluteTolerance(run_params),
                err_msg=message,
            )


def _test(name: str, run_params: RunParams, with_engines: bool) -> Callable[..., None]:
    def test(self: TrtIntegrationTest) -> None:
        self.RunTest(run_params, with_engines)

    test.__name__ = name
    return test


def _is_called(node: str, name: str) -> bool:
    return node == name or node.endswith(f"/{name}")


@contextlib.contextmanager
def _exact_float32() -> Iterator[None]:
    """Recent GPUs otherwise round the inputs of float32 products to 10 bits."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)
