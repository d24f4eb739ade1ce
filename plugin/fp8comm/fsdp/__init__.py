"""FP8 traffic for PyTorch's FSDP2."""

from fp8comm._kept.weight import scaled
from fp8comm.fsdp._enable import enable

__all__ = ["enable", "scaled"]
