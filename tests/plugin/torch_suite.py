"""torch_suite.py BACKEND OUTPUT [PATTERN...]

Runs PyTorch's distributed_test on the CPU, and writes each test's outcome to OUTPUT as JSON.
Whatever BACKEND is, the tests are those that the suite chooses for Gloo.

Importing PyTorch takes longer than most tests, so their processes are forked from this one.
"""

import gc
import importlib
import json
import multiprocessing
import os
import sys
import unittest
from fnmatch import fnmatchcase
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

# The suite reads these as it is imported.
os.environ.update(BACKEND="gloo", WORLD_SIZE="3", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist
from torch.testing._internal import common_distributed

from fp8comm._compat.process_groups import backend_of

FORK = multiprocessing.get_context("fork")
# The tests sleep more than they compute.
AT_ONCE = 4
NEEDS_GPU = unittest.skip("needs a GPU")
# PyTorch decides these by a backend's name, without asking the backend. A test that fails so runs
# again, with get_backend() giving the name that it wants, so that the rest of it is checked.
WANTED_NAMES = {
    "monitored_barrier is only implemented for GLOO": (dist.distributed_c10d, "gloo"),
    # DDP's log calls every backend that PyTorch does not ship "custom".
    "'custom' != 'fp8'": (dist, "custom"),
}

with mock.patch.multiple(
    common_distributed,
    # Older versions would start the ranks only to skip.
    skip_if_no_gpu=NEEDS_GPU,
    skip_if_lt_x_gpu=lambda *_, **__: NEEDS_GPU,
    # It asks for eight ranks, on behalf of tests whose subgroup is ranks 1 and 2.
    skip_if_small_worldsize=lambda test: test,
):
    from torch.testing._internal.distributed import distributed_test as suite


class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(FORK.Process)

    def run_test(self, name, *arguments):
        is_ours = backend_of(dist.group.WORLD) is not None
        assert is_ours == (suite.BACKEND == "fp8"), f"the default group is not {suite.BACKEND}"
        destroy = dist.destroy_process_group

        def destroy_together(group):
            dist.barrier()
            destroy(group)

        # In that test the other ranks may hang up before rank 0's millisecond is over, on Gloo too.
        is_racy = name == "test_barrier_timeout_arg"
        with mock.patch.object(dist, destroy.__name__, destroy_together if is_racy else destroy):
            super().run_test(name, *arguments)


class AlsoGloo(str):
    """Creates the groups of the backend that it spells, and takes the suite's branches for Gloo."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")

    def __ne__(self, other):
        return not self == other


def use(backend):
    """The suite's decorators have chosen the tests by now. Its bodies read the name again."""
    suite.BACKEND = AlsoGloo(backend)
    os.environ["BACKEND"] = backend
    for backends in common_distributed.DistTestCases.backend_feature.values():
        backends.add(backend)


def attempt(name):
    result = unittest.TestResult()
    unittest.TestSuite([Case(name)]).run(result)
    if problems := result.errors + result.failures:
        return "failed", problems[0][1]
    return ("skipped", result.skipped[0][1]) if result.skipped else ("passed", "")


def run_one(name, pipe):
    outcome, detail = attempt(name)
    for complaint, (module, wanted) in WANTED_NAMES.items():
        if complaint in detail:
            with mock.patch.object(module, "get_backend", return_value=wanted):
                outcome, detail = attempt(name)
            if outcome == "passed":
                outcome, detail = "passed renamed", complaint
    pipe.send((outcome, detail))


def run_all(names):
    waiting, running, outcomes = list(names), {}, {}
    while waiting or running:
        if waiting and len(running) < AT_ONCE:
            name = waiting.pop()
            if getattr(getattr(Case, name), "__unittest_skip__", False):
                outcomes[name] = attempt(name)
                continue
            ours, theirs = FORK.Pipe()
            process = FORK.Process(target=run_one, args=(name, theirs))
            process.start()
            theirs.close()
            running[ours] = name, process
        else:
            for pipe in wait(list(running)):
                name, process = running.pop(pipe)
                try:
                    outcomes[name] = pipe.recv()
                except EOFError:
                    process.join()
                    outcomes[name] = "failed", f"its process ended with code {process.exitcode}"
                process.join()
    return outcomes


def main(backend, output, *patterns):
    use(backend)
    torch.set_num_threads(1)
    # Each rank would import it on its own.
    importlib.import_module("torch._dynamo")
    # A collection in a child would copy every page that holds an object.
    gc.freeze()
    names = unittest.defaultTestLoader.getTestCaseNames(Case)
    chosen = [name for name in names if any(fnmatchcase(name, p) for p in patterns or ["*"])]
    Path(output).write_text(json.dumps(run_all(chosen), indent=1, sort_keys=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
