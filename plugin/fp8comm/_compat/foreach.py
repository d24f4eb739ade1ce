"""Operators on a list of tensors, which take one launch for all of them."""

import torch

add_ = torch._foreach_add_
sub_ = torch._foreach_sub_
norm = torch._foreach_norm
