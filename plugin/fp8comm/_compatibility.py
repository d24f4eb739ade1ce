"""Importing this refuses any PyTorch but the build's, since backends have no stable ABI."""

import torch

from fp8comm._built import TORCH_VERSION

if str(torch.__version__) != TORCH_VERSION:
    raise ImportError(
        f"fp8comm was built against PyTorch {TORCH_VERSION}, but this is {torch.__version__}; "
        "rebuild it in its source folder with "
        "`pip install --no-build-isolation --no-deps --force-reinstall .`"
    )
