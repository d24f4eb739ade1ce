"""All that users can reach, which every later release must keep working.

The arguments of AdamW and PrepareFp8Input are PyTorch's, and are compared in their own files.
"""

import inspect
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch._C import _distributed_c10d as c10d
from torch.distributed.tensor.parallel import PrepareModuleInput

import fp8comm
from fp8comm._compat.process_groups import backend_of
from samples import E4M3


def public(owner):
    return {name for name in dir(owner) if not name.startswith("_")}


def test_the_package():
    assert sorted(public(fp8comm)) == fp8comm.__all__
    assert fp8comm.__all__ == [
        "Recipe",
        "ScaledTensor",
        "all_gather",
        "all_reduce",
        "all_to_all",
        "broadcast",
        "cat",
        "compress",
        "ddp",
        "enable",
        "exact",
        "export",
        "fill_empty_",
        "fsdp",
        "optim",
        "quantize",
        "reduce_scatter",
        "stats",
        "tp",
    ]


@pytest.mark.parametrize(
    ("package", "names"),
    [("ddp", "enable"), ("fsdp", "enable scaled"), ("optim", "AdamW"), ("tp", "PrepareFp8Input")],
)
def test_the_subpackages(package, names):
    module = getattr(fp8comm, package)
    assert sorted(public(module)) == module.__all__ == names.split()


def test_no_other_module_can_be_imported():
    root = Path(fp8comm.__file__).parent
    paths = (file.relative_to(root).with_suffix("").parts for file in root.rglob("*.py"))
    assert not [path for path in paths if not any(part.startswith("_") for part in path)]
    packages = {file.parent.name for file in root.glob("[!_]*/**/__init__.py")}
    assert packages == {"ddp", "export", "fsdp", "optim", "tp"}


def test_the_classes():
    assert public(fp8comm.Recipe()) == {"scaling", "dtype", "pow2", "stochastic", "seed"}
    assert public(fp8comm.quantize(torch.ones(4))) == {"data", "scale", "recipe", "dequantize"}
    assert public(fp8comm.tp.PrepareFp8Input()) == public(PrepareModuleInput())
    parameters = [torch.nn.Parameter(torch.ones(4))]
    assert public(fp8comm.optim.AdamW(parameters)) == public(torch.optim.AdamW(parameters))


@pytest.mark.ranks(1)
def test_what_a_group_hands_out(group):
    _, work = fp8comm.all_gather(torch.ones(4), group=group, async_op=True)
    assert public(work) == {"wait", "is_completed"}
    stats = fp8comm.stats(group)
    assert type(stats) is dict
    assert {*stats} == {
        "collectives",
        "original_bytes",
        "wire_bytes",
        "internode_bytes",
        "fallbacks",
    }
    # PyTorch calls it by this name.
    assert public(backend_of(group)) - public(c10d.Backend) == {"perform_nocolor_split"}


def test_pickles_name_only_public_modules():
    optimizer = fp8comm.optim.AdamW([torch.nn.Parameter(torch.ones(4))])
    pickled = pickle.dumps([fp8comm.quantize(torch.ones(4)), optimizer])
    assert b"fp8comm.optim" in pickled
    assert not re.search(rb"fp8comm[.a-z]*\._", pickled)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (fp8comm.Recipe, f"(scaling='block', dtype={E4M3}, pow2=False, stochastic=False, seed=0)"),
        (fp8comm.ScaledTensor, "(data, scale, recipe)"),
        (fp8comm.ScaledTensor.dequantize, "(self, dtype=torch.bfloat16)"),
        (fp8comm.quantize, "(x, recipe='block', *, amax=None)"),
        (
            fp8comm.all_gather,
            "(x, recipe='block', *, dim=0, sizes=None, out_dtype=None, keep_fp8=False, "
            "group=None, async_op=False)",
        ),
        (fp8comm.broadcast, "(x, src, recipe='block', *, group=None, async_op=False)"),
        (
            fp8comm.all_to_all,
            "(x, recipe='block', *, output_split_sizes=None, input_split_sizes=None, "
            "out_dtype=None, keep_fp8=False, group=None, async_op=False)",
        ),
        (
            fp8comm.reduce_scatter,
            "(x, recipe='block', *, op='sum', sizes=None, out_dtype=None, "
            "group=None, async_op=False)",
        ),
        (fp8comm.all_reduce, "(x, recipe='block', *, op='sum', group=None, async_op=False)"),
        (
            fp8comm.compress,
            "(recipe='block', *, collectives=('all_reduce', 'reduce_scatter'), group=None, "
            "min_bytes=1048576)",
        ),
        (fp8comm.stats, "(group=None)"),
        (
            fp8comm.fsdp.enable,
            "(model, *, weights='auto', grads='auto', exempt=(), include=(), keep_fp8=False)",
        ),
        (fp8comm.fsdp.scaled, "(weight)"),
        (
            fp8comm.enable,
            "(model, *, weights='auto', grads='auto', exempt=(), include=(), keep_fp8=False)",
        ),
        (fp8comm.ddp.enable, "(model, *, grads='auto', exempt=())"),
        (fp8comm.exact, "(model)"),
        (fp8comm.export.tensors, "(model, recipe='tile', *, exempt=())"),
        (fp8comm.export.save, "(model, folder, recipe='tile', *, exempt=())"),
        (fp8comm.cat, "(tensors, dim=0)"),
        (fp8comm.fill_empty_, "(tensor)"),
    ],
)
def test_signatures(function, expected):
    parameters = inspect.signature(function).parameters.values()
    assert str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])) == expected
