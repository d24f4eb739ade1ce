"""What a tensor subclass with a __torch_dispatch__ of its own needs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

make_wrapper = torch.Tensor._make_wrapper_subclass
data_descriptor: Any = vars(torch._C.TensorBase)["data"]
without_torch_function = torch._C.DisableTorchFunctionSubclass


def written_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:  # noqa: ANN401
    """The arguments that an operator writes."""
    # The schemas of collectives do not say.
    if func.namespace == "c10d":
        return tree_leaves((args, kwargs))
    formals = func._schema.arguments
    given = {formal.name: value for formal, value in zip(formals, args, strict=False)} | kwargs
    return tree_leaves(
        [given.get(x.name) for x in formals if x.alias_info and x.alias_info.is_write]
    )
