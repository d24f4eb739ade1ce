"""What fp8comm knows of how transformers saves a model, and loads one in FP8.

A model of transformers has imported it, and nothing is imported here for any other.
"""

import copy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

EXPERTS = ".experts"
_EXPERT_WEIGHTS = {"gate_up_proj", "up_proj", "down_proj"}


def is_pretrained_model(model: nn.Module) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


class Skeleton:
    """The model that from_pretrained would make of a model's config, on the meta device.

    It has none of what training has added: wrappers, FSDP2's classes and swapped layers.
    """

    def __init__(self, operation: str, model: Any) -> None:  # noqa: ANN401
        from torch.distributed.fsdp import FSDPModule

        if getattr(model.config, "quantization_config", None) is not None:
            raise ValueError(f"{operation}: model is already quantized; dequantize it first")
        kind: Any = next(
            kind
            for kind in type(model).__mro__
            if not issubclass(kind, FSDPModule) and not kind.__module__.startswith("torch.")
        )
        config = copy.deepcopy(model.config)
        # save_pretrained leaves a name there.
        if isinstance(config.dtype, str):
            config.dtype = getattr(torch, config.dtype)
        try:
            # Some models draw on the CPU, whatever the default device is.
            with torch.device("meta"), torch.random.fork_rng(devices=[]):
                self._model = kind(config)
        except Exception as error:
            raise ValueError(
                f"{operation}: {kind.__name__}(config) fails, so transformers could not load "
                f"this model: {error}"
            ) from error
        self.modules: dict[str, nn.Module] = dict(self._model.named_modules(remove_duplicate=False))
        self.shapes = {name: tensor.shape for name, tensor in self._model.state_dict().items()}
        # For each weight that the loader ties to another, that other one.
        self.tied: dict[str, str] = self._model.all_tied_weights_keys
        self.unsaved = set(self._model._keys_to_ignore_on_save or ())

    def convert(self, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Renames, splits and joins the tensors into those of a checkpoint."""
        from transformers.core_model_loading import revert_weight_conversion

        converted: dict[str, torch.Tensor] = revert_weight_conversion(self._model, state)
        return converted

    def destinations(self) -> Callable[[str], str] | None:
        """From a name in an FP8 checkpoint to the parameter that the CPU's loader decodes it into.

        None if that loader refuses the model, even with every weight wide.
        """
        from transformers import FineGrainedFP8Config
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, rename_source_key
        from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

        loader = FineGrainedFP8HfQuantizer(FineGrainedFP8Config(dequantize=True))
        loader.pre_quantized = True
        try:
            rules = get_model_conversion_mapping(self._model, hf_quantizer=loader)
        except ValueError:
            # It cannot both decode a fused weight and split it.
            return None
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        # Such an operation asks for the scales that decoding has used up.
        operations = (operation for rule in converters for operation in rule.operations)
        if any(getattr(operation, "supports_many_to_many", False) for operation in operations):
            return None
        prefix, shapes = self._model.base_model_prefix, self.shapes

        def destination(name: str) -> str:
            renamed: str = rename_source_key(name, renamings, converters, prefix, shapes)[0]
            return name if renamed not in shapes and name in shapes else renamed

        return destination

    def is_replaced(self, path: str) -> bool:
        """Whether on a GPU the loader puts a module there that does the same work in FP8."""
        from transformers.quantizers.quantizers_utils import should_convert_module

        model, module = self._model, self.modules.get(path)
        in_fp32 = [*model._keep_in_fp32_modules, *model._keep_in_fp32_modules_strict]
        if module is None or not should_convert_module(path, in_fp32):
            return False
        if not path.endswith(EXPERTS):
            # It would put stacked experts in the place of a list of them.
            return type(module) is nn.Linear and f"{EXPERTS}." not in path
        return (
            module.state_dict().keys() <= _EXPERT_WEIGHTS
            and not getattr(module, "is_transposed", False)
            and getattr(module, "is_concatenated", True)
        )

    def write_configs(
        self,
        folder: Path,
        generation: Any,  # noqa: ANN401
        dtype: torch.dtype,
        quantization: dict[str, object] | None,
    ) -> None:
        """Writes all that save_pretrained does, except the weights."""
        from transformers.dynamic_module_utils import custom_object_save

        config = copy.deepcopy(self._model.config)
        config.dtype, config.architectures = dtype, [type(self._model).__name__]
        if quantization is not None:
            config.quantization_config = quantization
        if self._model._auto_class is not None:
            custom_object_save(self._model, folder, config=config)
        config.save_pretrained(folder)
        if generation is not None and self._model.can_generate():
            generation.save_pretrained(folder)
