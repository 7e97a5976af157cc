"""ONNX files in the `insightface` package's convention: channels first, and scaled exactly once.

That package feeds `(x - 127.5) / 127.5`, unless the names of a graph's first nodes suggest that it
subtracts and multiplies by itself. Then it feeds 0 to 255.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

_FIRST_NODES = 8
_SCALING_NAMES = (("Sub", "_minus"), ("Mul", "_mul"))
_MIRROR_KEY = "tf_flowext.mirror"
_INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
# The runtime raises its errors anyway, and warns at each batch of a file traced with one image.
_FATAL_ONLY = 4


def declare(model: Any, name: str, mirror: bool) -> None:
    """Renames a `ModelProto`'s input to `name`, and marks it as taking 0 to 255.

    A network may scale its input in any way, so the mark is `0 - x * -1` under the expected names.
    Graph optimizers would remove `(x - 0) * 1`, and fold a trailing `Mul` into the first layer.
    """
    graph, inner = model.graph, model.graph.input[0].name
    for constant, value in (("input_minus_one", -1), ("input_zero", 0)):
        graph.initializer.append(
            onnx.numpy_helper.from_array(np.array([value], np.float32), constant)
        )
    graph.input[0].name = name
    make = onnx.helper.make_node
    graph.node.insert(0, make("Mul", [name, "input_minus_one"], ["input_negated"], "Mul_input"))
    graph.node.insert(1, make("Sub", ["input_zero", "input_negated"], [inner], "Sub_input"))
    model.metadata_props.add(key=_MIRROR_KEY, value=str(mirror).lower())


class Recogniser:
    """An ONNX file as a function from RGB images in 0 to 255, channels last, to embeddings.

    Attributes:
        shape: The height, width and channels of an image, with None for a size that is free.
        mirror: False if the file is an export of a run that trained without mirrors.
        files: The file, and those that hold its external weights.
    """

    def __init__(self, op: str, path: Path, use_gpu: bool = True) -> None:
        self._who = f"{op}: {path}"
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        providers = ["CPUExecutionProvider"]
        if use_gpu and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            providers.insert(0, "CUDAExecutionProvider")
        try:
            model = onnx.load(str(path), format="protobuf", load_external_data=False)
            self._session = onnxruntime.InferenceSession(str(path), options, providers)
        except Exception as error:  # The runtime's errors share no narrower base.
            raise ValueError(f"{self._who} does not load as an ONNX model: {error}") from error
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        sizes = (
            [x if isinstance(x, int) and x > 0 else None for x in inputs[0].shape] if inputs else []
        )
        is_images = len(sizes) == 4 and sizes[1] in (1, 3) and inputs[0].type in _INPUT_TYPES
        if len(inputs) != 1 or len(outputs) != 1 or not is_images:
            raise ValueError(
                f"{self._who} is no recogniser, which has one float input of shape (batch, 3, "
                f"height, width) and one output; it has the inputs "
                f"{', '.join(f'{x.type} {x.shape}' for x in inputs)} and {len(outputs)} outputs"
            )
        self._input, self._batch = inputs[0], sizes[0]
        self.shape = (sizes[2], sizes[3], sizes[1])
        names = [node.name for node in model.graph.node[:_FIRST_NODES]]
        metadata = {x.key: x.value for x in model.metadata_props}
        # Our own exports take 0 to 255 even after a tool has renamed or removed the mark's nodes.
        self._takes_raw = _MIRROR_KEY in metadata or all(
            any(x.startswith(kind) for x in names) for kind in _SCALING_NAMES
        )
        self.mirror = metadata.get(_MIRROR_KEY) != "false"
        entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
        external = {path.parent / entry.value for entry in entries if entry.key == "location"}
        self.files = [path, *sorted(external)]

    def __call__(self, images: np.ndarray) -> np.ndarray:
        blob = np.transpose(images if self._takes_raw else (images - 127.5) / 127.5, (0, 3, 1, 2))
        size = self._batch or len(blob)
        # A file with a fixed batch size gets its last batch filled up.
        blob = np.pad(blob, [(0, -len(blob) % size), (0, 0), (0, 0), (0, 0)])
        parts = [self._run(blob[start : start + size]) for start in range(0, len(blob), size)]
        return np.concatenate(parts)[: len(images)]

    def _run(self, blob: np.ndarray) -> np.ndarray:
        fed = {self._input.name: np.ascontiguousarray(blob, _INPUT_TYPES[self._input.type])}
        try:
            return self._session.run(None, fed)[0]
        except Exception as error:
            raise ValueError(f"{self._who} fails on the shape {blob.shape}: {error}") from error
