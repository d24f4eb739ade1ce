"""The public functions on tensors, one to a file, and their torch.library operators."""
