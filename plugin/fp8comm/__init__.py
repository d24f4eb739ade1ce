"""FP8 collectives for PyTorch."""

import _fp8comm_entry
from fp8comm import _compatibility  # noqa: F401  # Must come before the extension loads.
from fp8comm._all_gather import all_gather
from fp8comm._quantize import quantize
from fp8comm._recipe import Recipe
from fp8comm._scaled_tensor import ScaledTensor
from fp8comm._stats import stats

__all__ = ["Recipe", "ScaledTensor", "all_gather", "quantize", "stats"]

# PyTorch skips the entry point under TORCH_DEVICE_BACKEND_AUTOLOAD=0.
_fp8comm_entry.register()
