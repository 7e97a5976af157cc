"""Writes arrays in the zip format of `torch.save`, with PyTorch's names for its parts."""

import pickle
import struct
import zipfile
from typing import NamedTuple

import numpy as np

KINDS = {"float32": "Float", "float16": "Half", "int64": "Long"}


class View(NamedTuple):
    """A tensor that may not fit its storage."""

    storage: np.ndarray
    offset: int
    shape: tuple
    strides: tuple


def save(content, path, compression=zipfile.ZIP_STORED):
    storages = []

    def opcodes(value):
        if isinstance(value, np.ndarray):
            strides = tuple(int(np.prod(value.shape[i + 1 :])) for i in range(value.ndim))
            value = View(value.ravel(), 0, value.shape, strides)
        if isinstance(value, View):
            kind = f"ctorch\n{KINDS[value.storage.dtype.name]}Storage\n".encode()
            rest = b"".join(map(opcodes, (str(len(storages)), "cpu", value.storage.size)))
            storages.append(value.storage)
            storage = b"(" + opcodes("storage") + kind + rest + b"tQ"
            fields = b"".join(map(opcodes, (*value[1:], False, {})))
            return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + fields + b"tR"
        if isinstance(value, dict):
            return b"}(" + b"".join(opcodes(k) + opcodes(v) for k, v in value.items()) + b"u"
        if isinstance(value, tuple):
            return b"(" + b"".join(map(opcodes, value)) + b"t"
        if isinstance(value, str):
            return b"X" + struct.pack("<I", len(value)) + value.encode()
        # Bytes stand for themselves, so that a test can write any opcodes.
        return value if isinstance(value, bytes) else pickle.dumps(value, 2)[2:-1]

    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02" + opcodes(content) + b".")
        for key, storage in enumerate(storages):
            archive.writestr(f"archive/data/{key}", storage.tobytes())
    return path
