"""Predicts the speed-up of FP8 collectives over bf16 NCCL. See docs/predictions.md."""
