import copy
import os
import pickle
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

import fp8comm
from pool import LOOPBACK
from samples import E5M2


@pytest.mark.parametrize("name", ["torch.backends", "torch.distributed.backends"])
def test_entry_points(name):
    assert metadata.entry_points(group=name)["fp8"].value == "_fp8comm_entry:register"


USES_A_STALE_BUILD = """
import torch.distributed as dist

def use(backend):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    dist.barrier()
    dist.destroy_process_group()

use("gloo")
for attempt in (lambda: __import__("fp8comm"), lambda: use("fp8")):
    try:
        attempt()
    except ImportError as error:
        print(error)
"""


def test_a_build_for_another_pytorch_fails_only_those_who_use_it(tmp_path):
    stale = tmp_path / "fp8comm"
    shutil.copytree(Path(fp8comm.__file__).parent, stale, ignore=shutil.ignore_patterns("*.so"))
    (stale / "_built.py").write_text('TORCH_VERSION = "2.3.4"')
    (stale / "_C.py").write_text('raise SystemExit("the extension was loaded")')
    printed = subprocess.check_output(
        [sys.executable, "-c", USES_A_STALE_BUILD],
        cwd=tmp_path,
        env=os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""},
        text=True,
    )
    refusal = (
        f"fp8comm was built against PyTorch 2.3.4, but this is {torch.__version__}; rebuild it "
        "with `pip install --no-build-isolation --no-deps --force-reinstall --no-cache-dir SOURCE`"
    )
    assert printed.count(refusal) == 2, printed


def test_the_extension_names_no_mpi_or_nccl_library():
    libraries = set(re.findall(rb"\0lib(\w+)\.so", Path(fp8comm._C.__file__).read_bytes()))
    assert b"torch_cpu" in libraries
    assert not libraries & {b"mpi", b"nccl", b"cudart", b"torch_cuda"}


def test_a_recipe_is_a_value():
    recipe = fp8comm.Recipe("row", E5M2, pow2=True, seed=2**64 - 1)
    assert pickle.loads(pickle.dumps(recipe)) == copy.deepcopy(recipe) == recipe
    assert len({recipe, copy.copy(recipe), fp8comm.Recipe()}) == 2
    with pytest.raises(AttributeError):
        recipe.scaling = "mx"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"scaling": "blocks"}, ValueError, "'blocks'.*tensor, row, block, tile, mx"),
        ({"scaling": 128}, TypeError, "scaling is 128"),
        ({"dtype": torch.float8_e4m3fnuz}, ValueError, "dtype is torch.float8_e4m3fnuz"),
        ({"dtype": "fp8"}, ValueError, "dtype is 'fp8'"),
        ({"pow2": "no"}, TypeError, "pow2 is 'no'"),
        ({"seed": -1}, ValueError, "seed is -1"),
    ],
)
def test_bad_recipes(arguments, error, message):
    with pytest.raises(error, match=f"Recipe: .*{message}"):
        fp8comm.Recipe(**arguments)


def test_a_gather_needs_a_group():
    with pytest.raises(ValueError, match="all_gather: there is no default group"):
        fp8comm.all_gather(torch.ones(4))
