import copy
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from fp8comm import _names, _policy
from fp8comm._arguments import WIDE
from fp8comm._compat import torchao
from fp8comm._compat.tensor_parallel import InputStyle
from fp8comm._recipe import Recipe, as_recipe, name_of
from fp8comm.tp._gather import count_fallback, decoded, gather, gather_exactly
from fp8comm.tp._suspension import Suspension, suspension_of

Layouts = Placement | tuple[Placement | None, ...] | None


def _float8_linears(module: nn.Module, chosen: str | None) -> dict[str, Any]:
    try:
        root = module.get_submodule(chosen or "")
    except AttributeError as error:
        raise ValueError(
            f"PrepareFp8Input: fwd_config_submodule_fqn is {chosen!r}, but {error}"
        ) from None
    found = {n: m for n, m in root.named_modules(prefix=chosen or "") if torchao.is_linear(m)}
    if chosen is not None and not found:
        raise ValueError(
            f"PrepareFp8Input: fwd_config_submodule_fqn is {chosen!r}, a {type(root).__name__}; "
            "it takes the name of a Float8Linear"
        )
    return found


def _ordinary_recipe(module: nn.Module) -> Recipe:
    """The format with the lower KL in perf/clients/tp_kl.py.

    A head's input can have channels so large that e2m5 would lose their neighbours.
    """
    paths = _names.module_paths(module)
    weights = [
        _policy.Candidate(
            [(m, "weight")], torch.Size([m.out_features, m.in_features]), torch.float32, True
        )
        for m in paths
        if isinstance(m, nn.Linear)
    ]
    verdicts = _policy.decide("PrepareFp8Input", paths, weights, exempt=())
    has_head = any(verdict.weight == "embedding" for verdict in verdicts)
    return Recipe("block", "e4m3" if has_head else "e2m5")


def _mm_config(linears: dict[str, Any], recipe: Recipe) -> object:
    if not linears:
        return None
    first = next(iter(linears))
    for name, linear in linears.items():
        casts = linear.config.cast_config_input, linear.config.cast_config_input_for_grad_weight
        if not all(map(torchao.has_one_scale, casts)):
            raise ValueError(
                f"PrepareFp8Input: Float8Linear {name!r} does not cast its input with one scale, "
                "and so cannot share a cast; use PrepareModuleInput"
            )
        if linear.linear_mm_config != linears[first].linear_mm_config:
            raise ValueError(
                f"PrepareFp8Input: Float8Linears {first!r} and {name!r} differ in their matmul "
                "config; name one that takes the input in fwd_config_submodule_fqn"
            )
    if recipe.scaling != "tensor" or recipe.stochastic or isinstance(recipe.dtype, str):
        raise ValueError(
            f"PrepareFp8Input: recipe is {recipe}; "
            f"Float8Linear {first!r} takes 'tensor' scaling, rounded to nearest, in e4m3 or e5m2"
        )
    return linears[first].linear_mm_config


def _untrainable(linears: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Those whose weight gradient would be a product of two e5m2 matrices, which GPUs lack."""
    return {
        name: linear
        for name, linear in linears.items()
        if not linear.config.emulate
        and recipe.dtype == torch.float8_e5m2
        and linear.config.cast_config_grad_output_for_grad_weight.target_dtype == recipe.dtype
    }


def _check_trainable(untrainable: dict[str, Any]) -> None:
    for name, linear in untrainable.items():
        if linear.weight.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"PrepareFp8Input: recipe is e5m2, and so is the grad_output of Float8Linear "
                f"{name!r}, but no matmul takes two such; make either e4m3fn, or freeze its weight"
            )


def _can_take(linear: nn.Linear, x: DTensor) -> bool:
    """Whether the gathered `x` fits it. A row-parallel linear takes a sharded input."""
    weight = linear.weight
    by_rows = isinstance(weight, DTensor) and weight.placements[-1].is_shard(1)
    return linear.in_features == x.shape[-1] and not by_rows


def _decode_input(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(decoded(x) for x in inputs)


class PrepareFp8Input(InputStyle):
    """PrepareModuleInput, whose gathers of fp32, bf16 and fp16 inputs travel in FP8.

    An input is cast and gathered once for all its consumers. torchao's Float8Linears get it in
    FP8, and ordinary linears dequantized. Gradients are reduced exactly, as by PrepareModuleInput.

    An ordinary linear fits an input if it has the input's width and is not row-parallel. Beside a
    Float8Linear, it dequantizes its own copy. A Float8Linear that gets an unquantized input casts
    it to the bits that it would have got.

    With Float8Linears, these are a ValueError:
    - matmul configs that differ, with no submodule named;
    - a Float8Linear that does not cast its input with one dynamic scale;
    - a recipe that is stochastic, is not scaled by "tensor", or is neither e4m3fn nor e5m2;
    - training a weight with an e5m2 recipe while its `grad_output` is e5m2 too, as torchao's is by
      default. No GPU multiplies two e5m2 matrices: set `cast_config_grad_output` to e4m3fn.

    recipe: a Recipe or a name of one. Float8Linears need "tensor", which is their default.
        Ordinary linears get block scaling by default, in which no token affects another: in e2m5,
        or in e4m3 if one is a head as fsdp.enable finds them. An input that fits linears of both
        kinds then travels unquantized.
    fwd_config_submodule_fqn: the Float8Linear whose matmul config to use, where they differ.
    """

    def __init__(
        self,
        *,
        input_layouts: Layouts = None,
        desired_input_layouts: Layouts = None,
        input_kwarg_layouts: dict[str, Placement] | None = None,
        desired_input_kwarg_layouts: dict[str, Placement] | None = None,
        use_local_output: bool = False,
        recipe: Recipe | str | None = None,
        fwd_config_submodule_fqn: str | None = None,
    ) -> None:
        super().__init__(
            input_layouts=input_layouts,
            desired_input_layouts=desired_input_layouts,
            input_kwarg_layouts=input_kwarg_layouts,
            desired_input_kwarg_layouts=desired_input_kwarg_layouts,
            use_local_output=use_local_output,
        )
        if not isinstance(fwd_config_submodule_fqn, str | None):
            raise TypeError(
                f"PrepareFp8Input: fwd_config_submodule_fqn is {fwd_config_submodule_fqn!r}; "
                "it takes a submodule's name"
            )
        self._recipe = None if recipe is None else as_recipe("PrepareFp8Input", recipe)
        self._recipe_name = ""
        self._suspension = Suspension()
        self._chosen = fwd_config_submodule_fqn
        self._mm_config: object = None
        self._untrainable: dict[str, Any] = {}
        # Ordinary linears beside Float8Linears, which by default must not share their one scale.
        self._ordinary: list[nn.Linear] = []

    def _bound_to(self, module: nn.Module) -> InputStyle:
        # One plan may be applied to many modules, each with a config of its own.
        bound = copy.copy(self)
        linears = _float8_linears(module, self._chosen)
        recipe = self._recipe or (Recipe("tensor") if linears else _ordinary_recipe(module))
        bound._recipe_name = name_of(recipe)
        bound._suspension = suspension_of(module)
        bound._mm_config = _mm_config(linears, recipe)
        bound._untrainable = _untrainable(linears, recipe)
        if linears:
            ordinary = [
                m for m in module.modules() if isinstance(m, nn.Linear) and not torchao.is_linear(m)
            ]
            for linear in ordinary:
                linear.register_forward_pre_hook(_decode_input)
            bound._ordinary = ordinary if self._recipe is None else []
        return bound

    def _prepare_one(
        self, x: object, mesh: DeviceMesh, layout: Placement | None, desired: Placement | None
    ) -> object:
        if layout is None:
            return x
        if not isinstance(x, torch.Tensor):
            raise TypeError(
                f"PrepareFp8Input: an input with a layout is a {type(x).__name__}; "
                "it takes a tensor, or None as its layout"
            )
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, mesh, (layout,), run_check=False)
        if desired is not None and desired != layout:
            x = self._redistribute(x, desired)
        return x.to_local() if self.use_local_output else x

    def _redistribute(self, x: DTensor, desired: Placement) -> DTensor:
        if len(x.placements) != 1:
            raise ValueError(
                f"PrepareFp8Input: an input is on a mesh of {len(x.placements)} dimensions; "
                "it takes one, that of tensor parallelism"
            )
        (current,) = x.placements
        is_gather = isinstance(current, Shard) and desired.is_replicate()
        if is_gather and self._suspension.depth > 0:
            return gather_exactly(x)
        if is_gather and x.dtype in WIDE:
            if any(_can_take(linear, x) for linear in self._ordinary):
                # One gather for each kind would take more bytes. A Float8Linear casts for itself.
                count_fallback(x, "mixed_linears")
                return gather_exactly(x)
            _check_trainable(self._untrainable)
            whole: DTensor = gather(x, self._recipe_name, self._mm_config)
            return whole
        if not current.is_replicate() and current != desired:
            count_fallback(x, "dtype" if is_gather else "not_a_gather")
        return x.redistribute(placements=(desired,))
