"""Weights that reach their modules in FP8, and the linear layer that multiplies by them."""
