"""Writes the files beside it. Run it with a Python that has PyTorch."""

import collections
from pathlib import Path

import torch

grid = torch.arange(24.0).reshape(2, 3, 4)
state = torch.nn.BatchNorm1d(2).state_dict()
state |= {
    "grid": grid,
    "view": grid.permute(2, 0, 1)[1::2, 1],
    "half": (grid / 4).half(),
    "bfloat16": (grid / 4).bfloat16(),
    "double": (grid / 4).double(),
    "empty": torch.zeros(0, 3),
    "parameter": torch.nn.Parameter(-grid),
}
content = {"epoch": 3, "milestones": collections.Counter([11, 17]), "state": state}
torch.save(content, Path(__file__).with_name("zip.pt"))
torch.save(content, Path(__file__).with_name("old.pt"), _use_new_zipfile_serialization=False)
