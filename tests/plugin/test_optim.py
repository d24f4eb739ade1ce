"""AdamW on plain parameters."""

import copy
import inspect
import io
import math
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import oracle
from fp8comm.optim import AdamW
from optim_reference import Twin, assert_same_state, stored
from optim_runs import SHAPES, assert_same_run, fill, follow, of, parameters, train
from samples import WIDE, assert_same, noise

FORMAT_1 = Path(__file__).parent / "data" / "adamw_format_1.pt"


def test_it_is_torchs_class_with_its_arguments():
    def described(optimizer):
        arguments = inspect.signature(optimizer).parameters.values()
        return [(argument.name, argument.kind, argument.default) for argument in arguments]

    assert issubclass(AdamW, torch.optim.AdamW)
    assert described(AdamW) == described(torch.optim.AdamW)


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize(
    "options",
    [
        {"fused": True},
        {"lr": 0.1, "betas": (0.8, 0.5), "eps": 1e-3, "weight_decay": 0.3, "amsgrad": True},
        {"lr": torch.tensor(0.05), "betas": (torch.tensor(0.5), 0), "maximize": True},
    ],
    ids=["default", "amsgrad", "maximize"],
)
def test_steps_equal_the_oracle(device, dtype, options):
    follow(AdamW(parameters(device, dtype), **options))


def test_it_stays_close_to_torch(device):
    ours, theirs = (
        train(kind(parameters(device), lr=0.01, weight_decay=0.1), range(10))
        for kind in (AdamW, torch.optim.AdamW)
    )
    start, ours, theirs = parameters(device)[-1], of(ours)[-1], of(theirs)[-1]
    assert 0 < (ours - theirs).norm() < 0.05 * (theirs - start).norm()


@pytest.mark.parametrize("betas", [(0.9, 0.95), (0.95, 0.95)], ids=str)
def test_weights_without_gradients_come_to_rest(device, betas):
    """Rounding to nearest alone would hold their first moment, while the second went to zero."""
    weight = nn.Parameter(torch.zeros(2, 128, device=device))
    optimizer = AdamW([weight], betas=betas, weight_decay=0)
    # The first block keeps one busy element, and so its scale. The second is idle as a whole.
    idle = torch.ones_like(weight, dtype=torch.bool)
    idle[0, 0] = False
    weight.grad = noise(2, 128, dtype=torch.float32).to(device)
    for step in range(600):
        optimizer.step()
        weight.grad[idle] = 0
        if step == 400:
            settled = weight.detach().clone()
    # With an exact moment they move by 6.8 and 12.6 times the rate.
    assert 6 < settled[idle].abs().mean() / optimizer.defaults["lr"] < 13
    assert settled[idle].abs().max() < 25 * optimizer.defaults["lr"]
    assert (weight.detach() - settled)[idle].abs().max() < 0.01 * optimizer.defaults["lr"]


@pytest.mark.parametrize("beta", [0.9, 0.95, 0.99, 0.999])
@pytest.mark.parametrize("shape", [(32, 128), (4096,)], ids=["fp8", "bf16"])
def test_a_steady_gradient_moves_weights_as_far_as_in_torch(device, shape, beta):
    """Rounding to nearest would stall the first moment, at a quarter of it for 0.99 in FP8."""
    weights = [nn.Parameter(torch.zeros(shape, device=device)) for _ in range(2)]
    for kind, weight in zip((AdamW, torch.optim.AdamW), weights, strict=True):
        weight.grad = torch.linspace(0.5, 1.5, 4096, device=device).view(shape)
        optimizer = kind([weight], betas=(beta, 0.999))
        for _ in range(600):
            optimizer.step()
    assert (weights[0].mean() / weights[1].mean()).item() == pytest.approx(1, abs=0.01)


def moved_as_in_torch(device, gradients, **options):
    """How far each optimizer moves a weight from zero."""
    weights = [nn.Parameter(torch.zeros(gradients[0].shape, device=device)) for _ in range(2)]
    for kind, weight in zip((AdamW, torch.optim.AdamW), weights, strict=True):
        optimizer = kind([weight], **options)
        for gradient in gradients:
            weight.grad = gradient.to(device)
            optimizer.step()
    return [weight.detach() for weight in weights]


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.95, 0.95)], ids=str)
@pytest.mark.parametrize("largest", [1e6, 1, 2.0**-45])
def test_a_steady_gradient_far_below_its_blocks_largest_moves_as_in_torch(device, largest, betas):
    gradient = largest * 1.3 * 2.0 ** -torch.tensor([[10], [15], [20], [25]]).repeat(1, 128)
    gradient[:, 0] = largest
    # Its square must stay within fp32.
    gradient = gradient.clamp(min=2.0**-58)
    ours, theirs = moved_as_in_torch(device, [gradient] * 300, betas=betas, eps=1e-8 * largest)
    assert (ours / theirs - 1).abs().max() < 0.1


def test_noisy_gradients_of_any_magnitudes_keep_their_momentum(device):
    magnitudes = 2.0 ** -torch.arange(0, 40, 5).repeat(16)
    gradients = [noise(16, 128, dtype=torch.float32, seed=n) * magnitudes for n in range(30)]
    ours, theirs = (x.view(-1, 8) for x in moved_as_in_torch(device, gradients, eps=1e-20))
    assert ((ours - theirs).norm(dim=0) / theirs.norm(dim=0)).max() < 0.1


def test_a_gradient_far_below_its_blocks_largest_takes_no_huge_step(device):
    weight = nn.Parameter(torch.zeros(64, 128, device=device))
    weight.grad = torch.logspace(-9, -4, 64, device=device)[:, None].repeat(1, 128)
    weight.grad[:, 0] = 1
    optimizer = AdamW([weight], lr=1, eps=0, weight_decay=0)
    for _ in range(300):
        before = weight.detach().clone()
        optimizer.step()
        assert (weight.detach() - before).abs().max() < 4


def test_a_slow_decay_of_subnormal_codes_equals_the_oracle(device):
    optimizer = AdamW(parameters(device, shapes=[(64, 128)]), betas=(0.0, 0.999))
    [weight], twin = of(optimizer), Twin(optimizer)
    weight.grad = torch.logspace(-7, 0, 128, device=device).repeat(64, 1)
    for _ in range(4):
        twin.step()
        optimizer.param_groups[0]["betas"] = (0.97, 0.999)
        weight.grad.zero_()
    twin.check()


def test_the_state_takes_five_bytes_and_a_scale(device):
    optimizer = train(AdamW(parameters(device, shapes=[(100, 128), (300,), (0, 4)])), range(1))
    held = [
        sum(x.nbytes for x in state.values() if torch.is_tensor(x))
        for state in optimizer.state.values()
    ]
    assert held == [12800 * 5 + 100 * 4 + 4, 300 * 6 + 4]


def test_groups_schedulers_and_missing_gradients(device):
    first, second, third, fourth = parameters(device, shapes=[(3, 50)] * 4)
    on_cpu, half = parameters("cpu")[0], parameters(device, torch.bfloat16)[0]
    optimizer = AdamW([{"params": [first, second, on_cpu, half]}, {"params": third, "eps": 0.1}])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    twin = Twin(optimizer)
    for step in range(3):
        fill(optimizer, step)
        if step == 1:
            second.grad = None
        twin.step()
        schedule.step()
    optimizer.add_param_group({"params": fourth, "amsgrad": True})
    train(optimizer, range(3, 5), twin)
    twin.check()
    assert [optimizer.state[p]["step"] for p in (first, second, fourth)] == [5, 4, 2]


def test_any_memory_format(device):
    kernel, matrix, wide = (p.detach() for p in parameters(device, shapes=[(4, 20, 3, 3)] * 3))
    strided = [kernel.to(memory_format=torch.channels_last), matrix.mT, wide[:, ::2]]
    skipped = wide[:, 1::2].clone()
    optimizer = AdamW([nn.Parameter(x) for x in strided])
    twin = follow(optimizer)
    for p in of(optimizer):
        p.grad = torch.ones((), device=device).expand(p.shape)
    twin.step()
    twin.check()
    assert [p.stride() for p in of(optimizer)] == [x.stride() for x in strided]
    assert_same(wide[:, 1::2], skipped)


def test_a_closure_and_version_counters(device):
    [weight] = parameters(device, shapes=[(3, 50)])
    optimizer, stale = AdamW([weight]), weight.square().sum()

    def closure():
        loss = weight.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == stale
    assert weight.square().sum() < stale
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_gradient_scaler(device):
    scaled, plain = (AdamW(parameters(device), fused=True) for _ in range(2))
    scaler = torch.amp.GradScaler(device, init_scale=8.0)
    for step in range(3):
        fill(scaled, step)
        for p in of(scaled):
            p.grad = scaler.scale(p.grad)
        if step == 1:
            of(scaled)[0].grad[1, 1] = math.inf
        scaler.step(scaled)
        scaler.update()
    assert_same_run(scaled, train(plain, [0, 2]))


def test_a_compiled_step_runs_eagerly():
    compiled, plain = AdamW(parameters("cpu")), AdamW(parameters("cpu"))
    step = torch.compile(compiled.step, backend="eager")
    for number in range(2):
        fill(compiled, number)
        step()
    assert_same_run(compiled, train(plain, range(2)))


def reloaded(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    fresh = AdamW([nn.Parameter(p.detach().clone()) for p in of(optimizer)])
    fresh.load_state_dict(torch.load(file, map_location="cpu"))
    return fresh


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize(
    "copier",
    [reloaded, copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))],
    ids=["state_dict", "deepcopy", "pickle"],
)
def test_a_resume_is_identical(device, dtype, copier):
    optimizer = train(AdamW(parameters(device, dtype), lr=0.1, amsgrad=True), range(2))
    resumed = copier(optimizer)
    assert_same_run(train(resumed, range(2, 4)), train(optimizer, range(2, 4)))


def test_a_resume_with_magnitudes_far_apart_is_identical(device):
    optimizer = AdamW(parameters(device, shapes=[(32, 128)]))
    twin = Twin(optimizer)
    for step in range(3):
        fill(optimizer, step)
        of(optimizer)[0].grad *= torch.logspace(-25, 5, 128, device=device)
        twin.step()
    state = optimizer.state[of(optimizer)[0]]
    expected = {key: value.clone() for key, value in state.items()}
    twin.check()
    resumed = reloaded(optimizer)
    assert_same(resumed.state[of(resumed)[0]]["exp_avg"].clone(), expected["exp_avg"])
    assert_same_run(train(resumed, [3]), train(optimizer, [3]))


def test_a_saved_moment_is_exact_at_any_magnitude(device):
    optimizer = AdamW(parameters(device, shapes=[(100, 128)]))
    fill(optimizer, 0)
    of(optimizer)[0].grad *= torch.logspace(-24, 15, 100, device=device)[:, None]
    twin = Twin(optimizer)
    twin.step()
    twin.check()
    assert_same_run(train(reloaded(optimizer), [1]), train(optimizer, [1]))


def test_state_passes_to_and_from_torchs_adamw(device):
    theirs = train(torch.optim.AdamW(parameters(device), lr=0.1, fused=True), range(2))
    ours, expected = AdamW(of(theirs)), copy.deepcopy(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    for index, state in expected["state"].items():
        moments = state["exp_avg"].cpu(), state["exp_avg_sq"].cpu()
        state["exp_avg"] = stored(*moments, len(SHAPES[index]) < 2)
    expected["state"][3] = {}
    expected["param_groups"][0] |= {"fused": None, "fp8comm_format": 1}
    assert_same_state(ours.state_dict(), expected)

    back = torch.optim.AdamW(parameters(device))
    back.load_state_dict(ours.state_dict())
    assert_same(back.state[of(back)[0]]["exp_avg"], expected["state"][0]["exp_avg"].float())
    assert train(back, [2]).state[of(back)[0]]["step"] == 3


def test_the_saved_state_has_the_parameters_memory_format(device):
    """torch's fused step walks a parameter and its state in the order of memory."""

    def kernel():
        [weight] = parameters(device, shapes=[(4, 20, 3, 3)])
        return nn.Parameter(weight.detach().to(memory_format=torch.channels_last))

    ours = train(AdamW([kernel()], amsgrad=True), range(2))
    plain = train(AdamW(parameters(device, shapes=[(4, 20, 3, 3)]), amsgrad=True), range(2))
    saved, expected = (optimizer.state_dict()["state"][0] for optimizer in (ours, plain))
    for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"):
        assert saved[key].stride() == kernel().stride()
        assert_same(saved[key].contiguous(), expected[key])
    assert_same_run(train(reloaded(ours), [2]), train(plain, [2]))


@pytest.mark.parametrize("kind", [AdamW, torch.optim.AdamW], ids=["ours", "torch"])
def test_a_saved_state_may_be_assigned(device, kind):
    """As ZeroRedundancyOptimizer resumes, without load_state_dict."""
    saved = train(kind(parameters(device), amsgrad=True), range(2)).state_dict()
    assigned, loaded = (AdamW(parameters(device), amsgrad=True) for _ in range(2))
    loaded.load_state_dict(saved)
    for index, state in saved["state"].items():
        assigned.state[of(assigned)[index]] = copy.deepcopy(state)
    assert_same_run(assigned, loaded)
    assert_same_run(train(assigned, range(2, 4)), train(loaded, range(2, 4)))

    assigned.state[of(assigned)[0]] = saved["state"][0]
    assigned.param_groups[0]["fp8comm_format"] = 2
    with pytest.raises(ValueError, match="has format 2"):
        assigned.step()


@pytest.mark.parametrize("copier", [reloaded, copy.deepcopy], ids=["state_dict", "deepcopy"])
def test_what_others_keep_in_the_state_survives(device, copier):
    """As a wrapper such as Lookahead keeps its slow weights."""
    optimizer, slow = train(AdamW(parameters(device)), [0]), noise(3, 50).to(device)
    optimizer.state[of(optimizer)[0]] |= {"slow": slow, "syncs": 3}
    optimizer.state["wrapper"] = {"period": 5}
    resumed = train(copier(optimizer), [1])
    state = resumed.state[of(resumed)[0]]
    assert (state["slow"].device, state["syncs"]) == (slow.device, 3)
    assert_same(state["slow"], slow)
    assert resumed.state["wrapper"] == {"period": 5}


def test_hooks_see_the_saved_form():
    optimizer, seen = train(AdamW(parameters("cpu")), [0]), []
    optimizer.register_state_dict_post_hook(lambda _, saved: {"inner": saved}, prepend=True)
    optimizer.register_load_state_dict_pre_hook(lambda _, given: given["inner"])
    optimizer.register_load_state_dict_post_hook(lambda self: seen.append(len(self.state)), True)
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert saved["inner"]["state"][0]["exp_avg"].dtype == torch.bfloat16
    assert seen == [len(SHAPES) - 1]


def test_format_1_still_opens(device):
    """The file holds a run after two steps, and a third. Never write it again."""
    run = torch.load(FORMAT_1)
    weights = [nn.Parameter(x.to(device)) for x in run["parameters"]]
    optimizer = AdamW([{"params": weights[:3]}, {"params": weights[3:]}])
    optimizer.load_state_dict(run["optimizer"])
    loaded = optimizer.state_dict()["state"]
    for index, state in run["optimizer"]["state"].items():
        for key, value in state.items():
            assert_same(loaded[index][key].float(), value.float())
    for p, gradient in zip(of(optimizer), run["gradients"], strict=True):
        p.grad = gradient.to(device)
    optimizer.step()
    for p, expected in zip(of(optimizer), run["next_parameters"], strict=True):
        assert_same(p.detach(), expected)


def test_any_moment_in_plain_blocks_loads_whole(device):
    """As release 0.1 saved them, whatever the second moment is."""
    optimizer = train(AdamW(parameters(device, shapes=[(64, 128)])), [0])
    saved = copy.deepcopy(optimizer.state_dict())
    spread = noise(64, 128, dtype=torch.float32) * torch.logspace(-7, 0, 128)
    codes, scale = oracle.quantize(spread, "block", pow2=True)
    moment = oracle.dequantize(codes, scale, "block", torch.bfloat16)
    saved["state"][0] |= {"exp_avg": moment, "exp_avg_sq": torch.logspace(9, -9, 128).repeat(64, 1)}
    optimizer.load_state_dict(saved)
    assert_same_state(optimizer.state_dict(), saved)


@pytest.mark.parametrize(
    ("part", "key", "value", "error", "message"),
    [
        ("group", "fp8comm_format", 2, ValueError, "has format 2, and this release reads format 1"),
        ("group", "betas", None, ValueError, "a group has no 'betas'"),
        ("group", "eps", -1.0, ValueError, "eps is -1.0"),
        ("group", "params", [0], ValueError, r"groups of \[1\] parameters.* of \[7\]"),
        ("group", "amsgrad", True, ValueError, "has no 'max_exp_avg_sq'"),
        ("state", "exp_avg", None, ValueError, "parameter 6 has no 'exp_avg'"),
        ("state", "exp_avg", torch.ones(129, 65), ValueError, r"\[129, 65\].*\[65, 129\]"),
        ("state", "exp_avg_sq", torch.ones(65, 129).int(), TypeError, "int32 as 'exp_avg_sq'"),
        ("state", "step", 1.5, ValueError, "1.5 as 'step'"),
    ],
)
def test_a_refused_load_changes_nothing(part, key, value, error, message):
    optimizer, untouched = (train(AdamW(parameters("cpu")), [0]) for _ in range(2))
    saved = train(AdamW(parameters("cpu"), lr=0.5), [1, 2]).state_dict()
    entries = saved["param_groups"][0] if part == "group" else saved["state"][6]
    entries[key] = value
    if value is None:
        del entries[key]
    with pytest.raises(error, match=f"AdamW.load_state_dict: .*{message}"):
        optimizer.load_state_dict(saved)
    assert_same_run(train(optimizer, [1]), train(untouched, [1]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capturable": True}, ValueError, "capturable is True"),
        ({"differentiable": True}, ValueError, "differentiable is True"),
        ({"lr": -1}, ValueError, "lr is -1"),
        ({"lr": torch.ones(2)}, TypeError, "lr is tensor"),
        ({"weight_decay": math.nan}, ValueError, "weight_decay is nan"),
        ({"betas": (0.9, 1.0)}, ValueError, r"betas\[1\] is 1.0"),
        ({"betas": 0.9}, TypeError, "betas is 0.9"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=f"AdamW: {message}"):
        AdamW(parameters("cpu"), **options)
    optimizer = AdamW(parameters("cpu"))
    with pytest.raises(error, match=f"AdamW: {message}"):
        optimizer.add_param_group({"params": parameters("cpu"), **options})
    assert len(optimizer.param_groups) == 1


def test_coupled_weight_decay_is_refused():
    with pytest.raises(ValueError, match="AdamW: decoupled_weight_decay is False"):
        AdamW([{"params": parameters("cpu"), "decoupled_weight_decay": False}])


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice():
    with pytest.raises(ValueError, match=r"twice|duplicate"):
        AdamW(parameters("cpu") * 2)


@pytest.mark.parametrize(
    ("value", "gradient", "error", "message"),
    [
        (torch.ones(2, 2).double(), torch.clone, TypeError, "is torch.float64"),
        (torch.ones(2, 2), torch.Tensor.to_sparse, TypeError, "is torch.sparse_coo"),
        (torch.ones(2, 2, device="meta"), torch.clone, ValueError, "is on meta"),
    ],
)
def test_a_refused_step_changes_nothing(value, gradient, error, message):
    optimizer = AdamW(parameters("cpu"))
    fill(optimizer, 0)
    bad = nn.Parameter(value)
    bad.grad = gradient(value)
    optimizer.add_param_group({"params": bad})
    with pytest.raises(error, match=f"AdamW: .*{message}"):
        optimizer.step()
    assert not optimizer.state
    assert_same(of(optimizer)[0].detach(), parameters("cpu")[0].detach())


def test_an_option_that_turns_bad_in_a_later_group_changes_nothing():
    optimizer = AdamW([{"params": parameters("cpu")} for _ in range(2)])
    fill(optimizer, 0)
    optimizer.param_groups[1]["lr"] = math.nan
    with pytest.raises(ValueError, match="AdamW: lr is nan"):
        optimizer.step()
    assert not optimizer.state
    assert_same(of(optimizer)[0].detach(), parameters("cpu")[0].detach())


def test_a_schedule_that_rounds_to_below_zero_steps_and_resumes():
    optimizer = AdamW(parameters("cpu"))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / 3, 0, total_iters=5)
    for step in range(6):
        train(optimizer, [step])
        schedule.step()
    assert optimizer.param_groups[0]["lr"] < 0
    resumed = AdamW([nn.Parameter(p.detach().clone()) for p in of(optimizer)])
    resumed.load_state_dict(optimizer.state_dict())
    assert_same_run(train(resumed, [6]), train(optimizer, [6]))


def test_capture_is_refused(gpu):
    optimizer = train(AdamW(parameters(gpu)), [0])
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device=gpu)
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            optimizer.step()
