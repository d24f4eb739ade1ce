"""The ways to shard a model that the benchmarks compare."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import fp8comm
import training


@dataclass(frozen=True)
class Contender:
    name: str
    # fp8comm's recipe, for weights and gradients.
    scaling: str | None = None
    # torchao's Float8Linear, with its FP8 all-gather, in place of every Linear.
    float8_linear: bool = False
    precomputed: bool = False
    # The gradients' recipe, where it is another.
    grads: str | None = None

    def shard(self, model: nn.Module, blocks: Iterable[nn.Module], mesh: DeviceMesh) -> None:
        if self.float8_linear:
            from torchao.float8 import Float8LinearConfig, convert_to_float8_training

            emulate = mesh.device_type == "cpu"
            config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=emulate)
            convert_to_float8_training(model, config=config)
        training.shard(model, blocks, mesh)
        if self.scaling:
            fp8comm.fsdp.enable(model, weights=self.scaling, grads=self.grads or self.scaling)

    def after_update(self, model: nn.Module) -> None:
        if self.precomputed:
            from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

            precompute_float8_dynamic_scale_for_fsdp(model)


STOCK = Contender("stock bf16")
TORCHAO = Contender("torchao", float8_linear=True)
PRECOMPUTED = Contender("torchao precomputed", float8_linear=True, precomputed=True)
BARE = Contender("fp8comm", "auto")
OURS = {scaling: Contender(f"fp8comm {scaling}", scaling) for scaling in training.SCALINGS}
NARROW = Contender("fp8comm fp6 and fp4", "fp6", grads="fp4")
INTO_FLOAT8_LINEAR = Contender("fp8comm tensor, Float8Linear", "tensor", float8_linear=True)
