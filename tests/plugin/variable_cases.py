"""variable_cases.py FOLDER: a rank of two, under the FP8COMM_ENABLE of test_variable.py.

It runs every case, and writes the error of each, or null, to FOLDER. A twin of a model, on which
enable is called, shows what the variable should do to it.
"""

import json
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    fully_shard,
    register_fsdp_forward_method,
)

import fp8comm
import wrappings
from fp8comm import _topology
from logs import logged, unquantized
from samples import assert_all_same, counted
from wrappings import batch, changed, ddp, fsdp, mixed, replicated, step, without_a_root

VALUE = "weights=tile,grads=row,exempt=blocks.1.*"
OPTIONS = {"weights": "tile", "grads": "row", "exempt": ["blocks.1.*"]}
OFF = {"weights": None, "grads": None}


def twin(wrap, group, options=OPTIONS):
    model = wrap(group)
    fp8comm.enable(model, **options)
    return model


def assert_is_enabled(model, wrap, group):
    with counted(group) as added:
        actual = step(model, group)
    assert_all_same(actual, step(twin(wrap, group), group))
    assert added["wire_bytes"] < 0.7 * added["original_bytes"]


def a_pattern_that_has_never_matched_is_an_error(group):
    """It comes first."""
    with pytest.raises(ValueError, match=r"FP8COMM_ENABLE: exempt has 'blocks.1.\*', which"):
        fully_shard(nn.Linear(8, 8))(torch.ones(8))


def first_step(wrap, group):
    with logged() as messages:
        model = wrap(group)
        step(model, group)
        step(model, group)
    assert len(messages) == (0 if group.rank() else 2 if wrap is mixed else 1), messages
    assert_is_enabled(wrap(group), wrap, group)


def compiled(wrap, group):
    torch.compiler.reset()
    assert_is_enabled(torch.compile(wrap(group), backend="eager"), wrap, group)


def after_a_validation(wrap, group):
    model = wrap(group)
    with torch.inference_mode():
        model(*batch(group))
    assert_is_enabled(model, wrap, group)


def one_rank_may_validate_alone_first(wrap, group):
    model = wrap(group)
    # On NCCL this call waits for the other ranks.
    collective = mock.patch.object(_topology, "connect_links", side_effect=AssertionError)
    with collective, torch.no_grad():
        model(*batch(group))
    assert_is_enabled(model, wrap, group)


def an_earlier_call_wins(wrap, group):
    model = twin(wrap, group, OFF)
    with counted(group) as added:
        step(model, group)
    assert added["collectives"] == 0


def a_later_call_wins(wrap, group):
    model = wrap(group)
    step(model, group)
    fp8comm.enable(model, **OFF)
    assert_all_same(step(model, group), step(twin(wrap, group, OFF), group))


def a_first_forward_within_exact(wrap, group):
    model = wrap(group)
    with fp8comm.exact(model):
        assert_all_same(step(model, group), step(twin(wrap, group, OFF), group))
    assert_is_enabled(model, wrap, group)


def a_call_on_a_part_wins_for_that_part(group):
    model = fsdp(group)
    fp8comm.fsdp.enable(model.blocks[0], **OFF)
    rounded = changed(model, step(model, group), step(twin(fsdp, group, OFF), group))
    assert rounded == {"embedding.weight", "head.weight"}


def ddps_own_call_wins(group):
    model = ddp(group)
    fp8comm.ddp.enable(model, grads=None)
    assert_all_same(step(model, group), step(twin(ddp, group, OFF), group))


def a_head_that_is_a_root_stays_exact(group):
    with logged() as messages:
        step(without_a_root(group), group)
    assert group.rank() or "head.weight" in unquantized(messages[0])["weights"]["embedding"][1]


def units_that_were_gathered_ahead(group):
    """As the schedules of pipelines do."""
    model = fsdp(group)
    model.unshard()
    model.blocks[0].unshard(async_op=True)
    assert_is_enabled(model, fsdp, group)


def another_method_than_forward(group):
    model = fsdp(group)
    type(model).score = type(model).forward
    register_fsdp_forward_method(model, "score")
    assert_all_same([model.score(*batch(group))], step(twin(fsdp, group), group)[:1])


def a_later_model_need_not_match_the_patterns(group):
    with counted(group) as added:
        fully_shard(nn.Linear(256, 256))(torch.ones(256))
    assert added["wire_bytes"] < 0.3 * added["original_bytes"]


def a_rank_that_joins_without_a_forward(group):
    model = ddp(group)
    with counted(group) as added, model.join():
        if group.rank() == 0:
            step(model, group)
    assert added["wire_bytes"] < 0.7 * added["original_bytes"]


def a_program_with_its_own_hook_runs_and_is_told(group):
    model = ddp(group)
    model.register_comm_hook(group, allreduce_hook)
    with logged() as messages:
        actual = step(model, group)
    assert_all_same(actual, step(twin(ddp, group, OFF), group))
    assert group.rank() or "will be compressed: ddp.enable: model has the comm" in messages[0]


def a_hook_after_the_first_forward_is_refused_by_name(group):
    model = ddp(group)
    step(model, group)
    with pytest.raises(RuntimeError, match=r"FP8COMM_ENABLE: .* before its first forward"):
        model.register_comm_hook(group, allreduce_hook)


def fsdp1_runs_and_is_told(group):
    with logged() as messages:
        model = FullyShardedDataParallel(wrappings.network(), device_id=torch.device("cpu"))
        model(*batch(group)).backward()
    assert group.rank() or "nothing under FSDP1 will be compressed" in messages[0]


def _for_each(case, *wraps):
    return {f"{case.__name__}-{wrap.__name__}": partial(case, wrap) for wrap in wraps}


def _named(*cases):
    return {case.__name__: case for case in cases}


CASES = (
    _named(a_pattern_that_has_never_matched_is_an_error)
    | _for_each(first_step, fsdp, wrappings.fsdp_replicated, ddp, replicated, without_a_root, mixed)
    | _for_each(compiled, fsdp, ddp, replicated)
    | _for_each(after_a_validation, fsdp, ddp)
    | _for_each(one_rank_may_validate_alone_first, ddp, replicated)
    | _for_each(an_earlier_call_wins, fsdp, ddp, replicated)
    | _for_each(a_later_call_wins, fsdp, ddp, replicated)
    | _for_each(a_first_forward_within_exact, fsdp, ddp, replicated)
    | _named(
        a_call_on_a_part_wins_for_that_part,
        ddps_own_call_wins,
        a_head_that_is_a_root_stays_exact,
        units_that_were_gathered_ahead,
        another_method_than_forward,
        a_later_model_need_not_match_the_patterns,
        a_rank_that_joins_without_a_forward,
        a_program_with_its_own_hook_runs_and_is_told,
        a_hook_after_the_first_forward_is_refused_by_name,
        fsdp1_runs_and_is_told,
    )
)


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    errors = {}
    for name, case in CASES.items():
        try:
            errors[name] = case(dist.group.WORLD)
        # pytest's own failures are not Exceptions.
        except BaseException:
            errors[name] = traceback.format_exc()
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(errors))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
