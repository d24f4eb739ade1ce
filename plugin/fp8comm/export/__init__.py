"""A model's weights in FP8, as inference engines take them."""

from fp8comm.export._save import save
from fp8comm.export._tensors import tensors

__all__ = ["save", "tensors"]
