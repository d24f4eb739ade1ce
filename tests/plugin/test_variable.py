"""FP8COMM_ENABLE. test_frameworks.py runs programs that never name fp8comm under it."""

import json
import re

import pytest

import _fp8comm_entry
import variable_cases
from fp8comm import Recipe
from fp8comm._variable.parse import parse
from programs import TORCHRUN, run

NOTHING = "FP8COMM_ENABLE: nothing has been compressed"


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What the job printed, and each rank's errors by case."""
    folder = tmp_path_factory.mktemp("variable")
    job = run(*TORCHRUN, variable_cases.__file__, folder, enable=variable_cases.VALUE, cwd=folder)
    return job.stderr, [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("case", variable_cases.CASES)
def test_on_two_ranks(ranks, case):
    for errors in ranks[1]:
        assert errors[case] is None, errors[case]


def test_a_job_that_compressed_does_not_say_otherwise(ranks):
    assert NOTHING not in ranks[0]


@pytest.fixture
def read(monkeypatch):
    def read(value):
        monkeypatch.setenv("FP8COMM_ENABLE", value)
        requested = _fp8comm_entry.requested()
        return requested and parse(requested)

    return read


@pytest.mark.parametrize("value", ["", " ", "0", "False", "OFF", "no", '"0"'])
def test_values_that_say_no(read, value):
    assert read(value) is None


@pytest.mark.parametrize("value", ["1", " 1\r", "True", "on", "YES", "'1'", "grads=auto"])
def test_values_that_ask_for_the_defaults(read, value):
    request = read(value)
    assert (request.weights.is_auto, request.grads.is_auto, request.patterns()) == (True, True, [])


def test_keep_fp8_takes_a_yes_or_patterns(read):
    assert read("keep_fp8=1").keep_fp8 is True
    assert read("keep_fp8=a.*,keep_fp8=b").patterns() == [("keep_fp8", "a.*"), ("keep_fp8", "b")]


@pytest.mark.parametrize(
    "value",
    [
        "weights=none,grads=row,exempt=Head.*,exempt=*.gate,include=x",
        ' Weights = None, GRADS="Row", include=x, exempt=Head.*, exempt = *.gate, ',
    ],
)
def test_a_list(read, value):
    request = read(value)
    assert (request.weights, request.grads.recipe) == (None, Recipe("row"))
    assert (request.exempt, request.include) == (["Head.*", "*.gate"], ["x"])


def test_the_narrow_recipes(read):
    request = read("weights=fp6,grads=FP4")
    assert request.weights.recipe == Recipe("block", "e2m3")
    assert request.grads.recipe == Recipe("mx", "e2m1")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("2", "'2' is no setting; it takes 1, 0, or a list"),
        (",", "'' is no setting"),
        ("block", "'block' is no setting.*weights=RECIPE"),
        ("weight=row", "'weight=row' is no setting"),
        ("grads=", "'grads=' is no setting"),
        ("exempt=a.*,b.*", r"'b\.\*' is no setting.*repeat the name"),
        ("exempt=a.* grads=row", "is no setting.*with commas"),
        ("weights=row;grads=row", "is no setting.*with commas"),
        ("grads=row,grads=mx", "sets grads more than once"),
        ("weights=blok", "weights: .*'blok'.*block"),
    ],
)
def test_wrong_values(read, value, message):
    with pytest.raises(ValueError, match=f"^FP8COMM_ENABLE is '{re.escape(value)}'.*{message}"):
        read(value)


def test_a_wrong_value_ends_the_program_at_its_import_of_torch(tmp_path):
    job = run("-c", "import torch; print('ran')", enable="grads=blok", cwd=tmp_path, check=False)
    assert (job.returncode, job.stdout) == (1, "")
    assert job.stderr.splitlines()[-1].startswith("FP8COMM_ENABLE is 'grads=blok': grads: ")


LISTS_PATCHES = """
import sys, torch
print("fp8comm" in sys.modules, "torch.distributed.fsdp" in sys.modules)
import fp8comm
finders = [f for f in sys.meta_path if "fp8comm" in type(f).__module__]
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
owners = (FSDPState, torch.distributed.fsdp.FullyShardedDataParallel,
          torch.nn.parallel.DistributedDataParallel, torch.distributed.distributed_c10d)
codes = [f.__code__ for o in owners for f in vars(o).values() if type(f) is type(lambda: 0)]
patched = [code for code in codes if code.co_filename.startswith(fp8comm.__path__[0])]
print(len(finders), len(hooks), len(patched))
"""


@pytest.mark.parametrize(
    ("value", "expected"), [(None, "False False 0 0 0"), ("1", "True False 2 1 7")]
)
def test_what_is_loaded_and_patched(tmp_path, value, expected):
    job = run("-c", LISTS_PATCHES, enable=value, cwd=tmp_path)
    assert job.stdout.split() == expected.split()
    assert NOTHING not in job.stderr


def test_a_missing_private_name_of_fsdp2_names_the_supported_versions(tmp_path):
    program = (
        "from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState\n"
        "del FSDPState._lazy_init\n"
        "import fp8comm"
    )
    job = run(
        "-c", program, enable="1", cwd=tmp_path, check=False, TORCH_DEVICE_BACKEND_AUTOLOAD="0"
    )
    assert "has no FSDPState._lazy_init; fp8comm supports PyTorch 2.11 to" in job.stderr


LOADS_AND_INFERS = """
import torch, torch.distributed as dist

if __name__ == "__main__":
    dist.init_process_group("gloo")
    loads = dist.get_rank() == 0
    context = {"num_workers": 1, "multiprocessing_context": "spawn"} if loads else {}
    with torch.no_grad():
        for batch in torch.utils.data.DataLoader(torch.ones(2, 4), **context):
            torch.nn.Linear(4, 4)(batch)
    dist.destroy_process_group()
"""


def test_of_a_launcher_its_ranks_and_their_workers_one_says_that_nothing_was_found(tmp_path):
    (tmp_path / "program.py").write_text(LOADS_AND_INFERS)
    assert run(*TORCHRUN, "program.py", enable="1", cwd=tmp_path).stderr.count(NOTHING) == 1


@pytest.mark.parametrize(
    "ending", ["", "torch.optim.SGD([w]).step(); os._exit(0)"], ids=["at exit", "at a step"]
)
def test_a_program_without_a_group_says_so_too(tmp_path, ending):
    program = (
        f"import os, torch; w = torch.ones(1, requires_grad=True); w.sum().backward()\n{ending}"
    )
    assert run("-c", program, enable="1", cwd=tmp_path).stderr.count(NOTHING) == 1
