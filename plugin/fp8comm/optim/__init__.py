"""Optimizers with FP8 state."""

from fp8comm.optim._adamw import AdamW

__all__ = ["AdamW"]
