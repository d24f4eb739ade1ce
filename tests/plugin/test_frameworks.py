"""Released frameworks on two ranks, with FP8COMM_ENABLE=1 as the only change."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch

import frameworks
from frameworks import ON_CPU, ON_GPU, RESUMABLE, STEPS
from programs import TORCHRUN, run
from samples import assert_all_same

PACKAGES = {
    "trainer": ["transformers", "accelerate", "peft"],
    "lightning": ["lightning"],
    "torchtitan": ["torchtitan"],
}
# Later releases are configured differently, and need a later PyTorch.
TORCHTITAN = "0.2.2"
# Of stock's bytes. The other cases need under 0.4.
MOST_BYTES = {
    # The adapters of a model that transformers has sharded are averaged outside FSDP2.
    "trainer-fsdp2-lora": 0.5,
    # It gathers in bf16.
    "torchtitan-llama": 0.5,
    "torchtitan-experts": 0.5,
}


def missing(case):
    names = PACKAGES[case.partition("-")[0]]
    lacks = [name for name in names if not find_spec(name)]
    if "torchtitan" in names and (lacks or version("torchtitan") != TORCHTITAN):
        lacks = [f"torchtitan=={TORCHTITAN}"]
    return lacks + ["a GPU"] * (case in ON_GPU and not torch.cuda.is_available())


def each_of(cases):
    def skip(case):
        return pytest.mark.skipif(bool(missing(case)), reason=f"needs {missing(case)}")

    return pytest.mark.parametrize("case", [pytest.param(c, marks=skip(c)) for c in cases])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Gives each rank's record. The CPU's cases share their processes, which are slow to start."""
    folder = tmp_path_factory.mktemp("frameworks")
    # On one GPU, NCCL's traffic goes through the sockets.
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]

    @functools.cache
    def jobs_of(cases, gpus):
        def job(name, enable):
            cache = folder / name / "datasets"
            variables = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(cache)}
            arguments = [*TORCHRUN, frameworks.__file__, name, *cases]
            return run(
                *arguments,
                enable=enable,
                cwd=folder,
                check=False,
                CUDA_VISIBLE_DEVICES=gpus,
                **variables,
            )

        with ThreadPoolExecutor(2 if gpus else 1) as threads:
            return list(threads.map(job, ["stock", "fp8"], [None, "1"]))

    def load(name, case, part="unbroken"):
        on_cpu = tuple(other for other in ON_CPU if not missing(other))
        for job in jobs_of((case,), gpu) if case in ON_GPU else jobs_of(on_cpu, ""):
            assert job.returncode == 0, job.stdout + job.stderr
            assert "FP8COMM_ENABLE:" not in job.stdout + job.stderr
        return [torch.load(folder / name / case / part / f"rank-{r}.pt", "cpu") for r in (0, 1)]

    return load


@each_of(frameworks.CASES)
def test_the_sockets_carry_fewer_bytes(results, case):
    stock, fp8 = (sum(sum(r["bytes"]) for r in results(name, case)) for name in ("stock", "fp8"))
    print(f"{fp8:,} bytes in place of {stock:,}")
    assert 0.15 < fp8 / stock < MOST_BYTES.get(case, 0.4)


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
