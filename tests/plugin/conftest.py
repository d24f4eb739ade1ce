"""A test marked `ranks(2, 3)` runs on every rank of a group of 2, and then of 3.

It takes that group as `group`. Its other arguments are pickled, so parameters work, and of the
fixtures only those that are plain values. In it, assert after the last collective where possible.

Odd ranks run in PyTorch's deterministic mode, so that each such test covers both modes.
With --deterministic, every process does. To save time, that pass leaves out the FSDP tests that
run on ranks, except those of shapes, and the files of ONCE.
"""

import inspect

import pytest
import torch

from pool import SIZE, Members, Pool

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
MOST_BREAKDOWNS = 3
ONCE = {
    "test_clients.py",
    "test_ddp.py",
    "test_doctor.py",
    "test_faults.py",
    "test_frameworks.py",
    "test_optim_sharded.py",
    "test_package.py",
    "test_soak.py",
    "test_torch_suite.py",
    "test_tp_copies.py",
    "test_variable.py",
}


def pytest_addoption(parser):
    parser.addoption(
        "--deterministic", action="store_true", help="run in PyTorch's deterministic mode"
    )


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        name = item.path.name
        costly = name.startswith("test_fsdp_") and item.get_closest_marker("ranks")
        return name in ONCE or (costly and name != "test_fsdp_shapes.py")

    if config.getoption("deterministic"):
        config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
        items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture(scope="session", autouse=True)
def all_deterministic(pytestconfig):
    wanted = pytestconfig.getoption("deterministic")
    if wanted:
        torch.use_deterministic_algorithms(True)
    return wanted


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=NEEDS_GPU)])
def gpu(request):
    return request.param


def is_bound(marker):
    return marker.kwargs.get("bound", False)


@pytest.fixture(scope="session")
def run_on_ranks(request, tmp_path_factory, all_deterministic):
    def start(bound):
        return Pool(tmp_path_factory.mktemp("ranks") / "store", bound, all_deterministic)

    markers = [marker for item in request.session.items for marker in item.iter_markers("ranks")]
    pools = {bound: start(bound) for bound in set(map(is_bound, markers))}
    breakdowns = []

    def run(test, arguments, bound):
        if len(breakdowns) >= MOST_BREAKDOWNS:
            pytest.fail(f"not run, after ranks hung or died in {breakdowns}", pytrace=False)
        if bound not in pools:
            pools[bound] = start(bound)
        failures = pools[bound].run(test, arguments)
        if pools[bound].broken:
            del pools[bound]
            breakdowns.append(test.__name__)
        if failures:
            report = "\n".join(f"rank {rank}: {text}" for rank, text in sorted(failures.items()))
            pytest.fail(report, pytrace=False)

    yield run
    for pool in pools.values():
        pool.dismiss()
    exit_codes = [pool.exit_codes() for pool in pools.values()]
    assert exit_codes == [[0] * SIZE] * len(pools), "destroy_process_group did not end cleanly"


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        groups = [
            pytest.param(Members(size, backend), id=f"{size}x{backend}")
            for backend in marker.kwargs.get("backends", ["fp8"])
            for size in marker.args
        ]
        metafunc.parametrize("group", groups)


@pytest.fixture(autouse=True)
def _runner(request):
    marked = request.node.get_closest_marker("ranks")
    return request.getfixturevalue("run_on_ranks") if marked else None


def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    test, values = pyfuncitem.obj, pyfuncitem.funcargs
    arguments = {name: values[name] for name in inspect.signature(test).parameters}
    values["_runner"](test, arguments, is_bound(marker))
    return True
