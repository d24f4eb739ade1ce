"""Released frameworks on two ranks of the CPU, with FP8COMM_ENABLE=1 as the only change."""

from importlib.util import find_spec

import pytest
import torch

import frameworks
from frameworks import RESUMABLE, STEPS
from programs import TORCHRUN, run
from samples import assert_all_same

PACKAGES = {"trainer": ["transformers", "accelerate", "peft"], "lightning": ["lightning"]}


def missing(case):
    return [name for name in PACKAGES[case.partition("-")[0]] if not find_spec(name)]


def each_of(cases):
    def skip(case):
        return pytest.mark.skipif(bool(missing(case)), reason=f"needs {missing(case)}")

    return pytest.mark.parametrize("case", [pytest.param(c, marks=skip(c)) for c in cases])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Gives each rank's record. The cases share their processes, which are slow to start."""
    folder = tmp_path_factory.mktemp("frameworks")
    cases = [case for case in frameworks.CASES if not missing(case)]
    for name, enable in [("stock", None), ("fp8", "1")]:
        arguments = [*TORCHRUN, frameworks.__file__, name, *cases]
        job = run(*arguments, enable=enable, cwd=folder, HF_HUB_OFFLINE="1")
        assert "FP8COMM_ENABLE:" not in job.stderr

    def load(name, case, part="unbroken"):
        return [torch.load(folder / name / case / part / f"rank-{rank}.pt") for rank in (0, 1)]

    return load


@each_of(frameworks.CASES)
def test_the_sockets_carry_fewer_bytes(results, case):
    stock, fp8 = (sum(sum(r["bytes"]) for r in results(name, case)) for name in ("stock", "fp8"))
    print(f"{fp8:,} bytes in place of {stock:,}")
    # From fp32. The adapters of a model that transformers has sharded are averaged outside FSDP2.
    assert 0.15 < fp8 / stock < (0.5 if case == "trainer-fsdp2-lora" else 0.4)


@each_of(frameworks.CASES)
def test_the_loss_is_near_stocks(results, case):
    for stock, fp8 in zip(results("stock", case), results("fp8", case), strict=True):
        exact, rounded = torch.tensor(stock["losses"]), torch.tensor(fp8["losses"])
        progress, gap = exact[0] - exact[-1], (rounded - exact).abs().max()
        print(f"a gap of {gap:.5f}, in a fall of {progress:.3f}")
        assert len(exact) == STEPS
        assert 0 < gap < 0.1 * progress


@each_of(RESUMABLE)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(results, case):
    for unbroken, resumed in zip(
        results("fp8", case), results("fp8", case, "resumed"), strict=True
    ):
        assert resumed["losses"] == unbroken["losses"][STEPS // 2 :]
        assert_all_same(resumed["weights"], unbroken["weights"])
