"""Makes the environment in which `dry_run_h100.py` runs, in the folder that it is given."""

import sys
from pathlib import Path

from tools.environments import Project

# Pinned, because the script uses JAX's private names, and the limits count this XLA's kernels.
REQUIREMENTS = (
    *(f"{name}==0.11.2" for name in ("jax", "jax-cuda13-plugin", "jax-cuda13-pjrt")),
    *(f"{name}==13.0.88" for name in ("nvidia-cuda-nvcc", "nvidia-nvvm")),
    "nvidia-cuda-runtime",
)

if __name__ == "__main__":
    Project.having(Path(sys.argv[1]).resolve(), "3.12", REQUIREMENTS)
