"""The private state of DistributedDataParallel."""

from typing import Any, cast

import torch
from torch._C._distributed_c10d import GradBucket as GradBucket
from torch.nn.parallel import DistributedDataParallel

from fp8comm._compat import parts
from fp8comm._compat.autograd import current_backward
from fp8comm._compat.dtensor import local_of


def ignored_parameters(wrapper: DistributedDataParallel) -> set[torch.Tensor]:
    names = wrapper.parameters_to_ignore
    return {parameter for name, parameter in wrapper.module.named_parameters() if name in names}


def part_of(parameter: torch.Tensor) -> parts.Part:
    """DDP turns a DTensor parameter into its local part, which remembers the spec."""
    return parts.part_of(parameter.shape, getattr(parameter, "_st_info", None))


def localized(parameter: torch.Tensor) -> torch.Tensor:
    """A stand-in for what replicate() will hand to its wrapper."""
    local: Any = local_of(parameter).detach().requires_grad_(parameter.requires_grad)
    local._st_info = getattr(parameter, "_spec", None) or getattr(parameter, "_st_info", None)
    return cast(torch.Tensor, local)


def check_reducer(wrapper: DistributedDataParallel) -> None:
    """Refuses the settings under which gradients would not reach a hook in buckets."""
    if wrapper._use_python_reducer:
        raise ValueError(
            "ddp.enable: model was wrapped under torch._dynamo.config.optimize_ddp = "
            "'python_reducer', which has no buckets; any other setting works"
        )
    if wrapper._delay_all_reduce_params:
        raise ValueError(
            "ddp.enable: model has delay_all_reduce_named_params, whose gradients DDP shows to no "
            "hook; leave that out"
        )
    if any(hasattr(parameter, "_in_backward_optimizers") for parameter in wrapper.parameters()):
        raise ValueError(
            "ddp.enable: model has an optimizer that runs in backward, which needs DDP's only "
            "communication hook; step after backward"
        )


def hook_name(wrapper: DistributedDataParallel) -> str | None:
    """The name of the communication hook, which may be one of those written in C++."""
    name: str | None = wrapper._get_ddp_logging_data().get("comm_hook")
    return name


def hook_states(wrapper: DistributedDataParallel) -> list[object]:
    # A wrapper that delays every all-reduce has no such list.
    return [state for _, state in getattr(wrapper, "_comm_hooks", ())]


def averages_over_active_ranks(wrapper: DistributedDataParallel) -> bool:
    """Under join(divide_by_initial_world_size=False), which DDP leaves to a hook to honour."""
    return wrapper._join_config.enable and not wrapper._divide_by_initial_world_size


def has_joined() -> bool:
    """Within a hook: whether this rank has run out of inputs. It is then outside any backward."""
    return current_backward() is None


def bucketed_parameters(wrapper: DistributedDataParallel) -> list[torch.Tensor]:
    return list(wrapper._module_parameters)
