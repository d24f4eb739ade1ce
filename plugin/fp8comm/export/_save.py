import json
import logging
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import nn

from fp8comm._arguments import WIDE
from fp8comm._recipe import Recipe
from fp8comm.export._agreement import Agreement
from fp8comm.export._folder import CONFIG, drafting
from fp8comm.export._layout import SCALES
from fp8comm.export._plan import Plan, make_plan
from fp8comm.export._state import unwrapped
from fp8comm.export._tensors import batches_of, converted, gather
from fp8comm.export._tiles import TILE

_OPERATION = "export.save"


def _check_complete(plan: Plan) -> None:
    if (skeleton := plan.layout.skeleton) is None:
        return
    missing = skeleton.shapes.keys() - plan.state.keys() - skeleton.unsaved
    if missing:
        raise ValueError(
            f"{_OPERATION}: model lacks {len(missing)} of the tensors that its config calls for, "
            f"such as {min(missing)}; it takes a whole model, and export.tensors takes a part"
        )


def _configs(plan: Plan, model: nn.Module) -> dict[str, str]:
    """The text of config.json, and of the other files that go with the weights."""
    quantization: dict[str, object] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [TILE, TILE],
        "modules_to_not_convert": plan.wide_modules,
    }
    if plan.layout.skeleton is None:
        return {CONFIG: json.dumps({"quantization_config": quantization}, indent=2) + "\n"}
    # Most of the model decides, since a few weights may be pinned to fp32.
    elements = Counter(dict.fromkeys(WIDE, 0))
    for entry in plan.state.values():
        elements[entry.tensor.dtype] += entry.tensor.numel()
    dtype = max(WIDE, key=elements.__getitem__)
    generation = getattr(unwrapped(model), "generation_config", None)
    with TemporaryDirectory() as folder:
        declared = quantization if plan.layout.takes_fp8 else None
        plan.layout.skeleton.write_configs(Path(folder), generation, dtype, declared)
        return {path.name: path.read_text(encoding="utf-8") for path in Path(folder).iterdir()}


def _wide_weights(plan: Plan) -> dict[str, str]:
    """Why each parameter or buffer with rows and columns stayed wide."""
    return {name: reason for name, reason in plan.reasons.items() if reason not in ("", "vector")}


def _warn_if_all_wide(plan: Plan) -> None:
    if all(plan.reasons.values()):
        counts = ", ".join(f"{n} {why}" for why, n in Counter(_wide_weights(plan).values()).items())
        logging.getLogger("fp8comm").warning(
            "fp8comm.%s: no weight is in FP8; the reasons are: %s", _OPERATION, counts
        )


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    recipe: Recipe | str = "tile",
    *,
    exempt: Iterable[str] = (),
) -> None:
    """Writes what tensors() yields into `folder`, as sharded safetensors with their config.

    If the model is sharded, call it on every rank: the lowest writes, and all return, or raise,
    when it has finished. An earlier export in `folder` is replaced only by a whole one, any other
    checkpoint is never replaced, and other files stay.

    A folder whose config.json is not a model's is refused. After an error the folder has the
    earlier export, or the whole new one. The same holds after a kill, with one exception. While a
    changed config is being put in place there is no config.json, so nothing loads, and the next
    save begins by restoring the earlier export.

    The index says under `metadata.wide` why a weight keeps its dtype:
    - embedding, exempt, pinned, table, dtype, small: as in training;
    - router: it is the router of a mixture of experts;
    - tied: it has several names;
    - not_linear: it is of another module than nn.Linear, such as GPT-2's Conv1D;
    - partial_tiles: a side is no multiple of 128;
    - loader: transformers could not load it in FP8;
    - shared: it is joined or listed with a wide one.

    For the few architectures of which transformers can load no FP8 checkpoint, it writes a plain
    one.
    """
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"{_OPERATION}: folder is {folder!r}; it takes a path")
    if not os.fspath(folder):
        raise ValueError(f"{_OPERATION}: folder is empty; it takes a path, such as '.'")
    if find_spec("safetensors") is None:
        raise ImportError(f"{_OPERATION} needs safetensors: pip install 'safetensors[torch]'")
    plan = make_plan(_OPERATION, model, recipe, exempt)
    _check_complete(plan)
    ranks = Agreement(_OPERATION, [entry.shard for entry in plan.state.values()])
    with ExitStack() as stack:
        draft, configs = None, {}
        with ranks.on_outcome():
            if ranks.is_first:
                configs = _configs(plan, model)
                # Only a config can tell that the model is whole.
                names = plan.state.keys() if plan.layout.skeleton is None else None
                path = Path(folder).expanduser()
                draft = stack.enter_context(drafting(_OPERATION, path, configs, names))
        for batch in batches_of(plan):
            whole = gather(plan, batch)
            with ranks.on_outcome():
                if draft:
                    for name, tensor in converted(plan, batch, whole):
                        draft.add(name, tensor, joins_previous=name.endswith(SCALES))
            del whole
        with ranks.on_outcome():
            if draft:
                draft.commit(configs, {"wide": _wide_weights(plan)})
                stack.close()
                _warn_if_all_wide(plan)
