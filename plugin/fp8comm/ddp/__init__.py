"""FP8 gradients for PyTorch's DistributedDataParallel."""

from fp8comm.ddp._enable import enable

__all__ = ["enable"]
