"""What AdamW shows under torch's state keys behaves as torch's does, or raises."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

from fp8comm.optim import AdamW
from optim_reference import assert_same_state
from optim_runs import assert_same_run, of, parameters, train
from samples import assert_same, noise

KEYS = ("exp_avg", "exp_avg_sq")
ALONE = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def trained(kind, device, shape=(8, 128), **options):
    """Gives the optimizer, and the state of its parameter, whose gradients lie far apart."""
    optimizer = kind(parameters(device, shapes=[shape]), lr=0.1, weight_decay=0, **options)
    advance(optimizer, range(3))
    return optimizer, optimizer.state[of(optimizer)[0]]


def advance(optimizer, steps):
    [weight] = of(optimizer)
    magnitudes = torch.logspace(-6, 0, weight.shape[-1])
    for step in steps:
        gradient = noise(*weight.shape, dtype=torch.float32, seed=step) * magnitudes
        weight.grad = gradient.to(weight.device)
        optimizer.step()
    return optimizer


def clear_a_row(state):
    for key in KEYS:
        state[key][5] = 0


def clear_through_data(state):
    for key in KEYS:
        state[key].data.view(-1)[640:].chunk(2)[1].zero_()


def prune(state):
    kept = torch.arange(128, device=state["exp_avg"].device) % 3 == 0
    state["exp_avg"][..., ~kept] = 0
    state["exp_avg_sq"] *= kept


def negate_the_first(state):
    torch.neg(state["exp_avg"], out=state["exp_avg"])


def raise_the_second(state):
    torch._foreach_mul_([state["exp_avg_sq"]], 16)


def clear_a_row_of_the_second(state):
    state["exp_avg_sq"][5].zero_()


def replace_the_first(state):
    state["exp_avg"] = torch.zeros_like(state["exp_avg"])


def replace_the_second(state):
    state["exp_avg_sq"] = state["exp_avg_sq"] * 16


def swap_rows(state):
    for key in KEYS:
        state[key].data = state[key].flip(0)


def restart(state):
    for value in state.values():
        value.zero_()


def edit_in_inference_mode(state):
    with torch.inference_mode():
        state["exp_avg"].reshape(-1).to(state["exp_avg"].device).mul_(-1)
    state["exp_avg"].mul_(2)


@pytest.mark.parametrize(
    "edit",
    [
        clear_a_row,
        clear_through_data,
        prune,
        negate_the_first,
        raise_the_second,
        clear_a_row_of_the_second,
        replace_the_first,
        replace_the_second,
        swap_rows,
        restart,
        edit_in_inference_mode,
    ],
)
def test_an_edit_has_torchs_effect(device, edit):
    moves = []
    for kind in (AdamW, torch.optim.AdamW):
        optimizer, state = trained(kind, device)
        before = of(optimizer)[0].detach().clone()
        edit(state)
        moves.append(of(advance(optimizer, [3, 4]))[0].detach() - before)
    ours, theirs = moves
    assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max() < 0.12


def test_a_cleared_row_stays_where_it_is(device):
    optimizer, state = trained(AdamW, device)
    [weight] = of(optimizer)
    before = weight.detach().clone()
    clear_a_row(state)
    weight.grad[5] = 0
    optimizer.step()
    assert (weight != before).any(dim=1).tolist() == [row != 5 for row in range(8)]


@pytest.mark.parametrize("shape", [(8, 128), (128,)], ids=["fp8", "bf16"])
def test_a_moment_reads_as_the_saved_one(device, shape):
    optimizer, state = trained(AdamW, device, shape, amsgrad=True)
    saved = trained(AdamW, device, shape, amsgrad=True)[0].state_dict()["state"][0]
    assert list(state) == list(trained(torch.optim.AdamW, device, shape, amsgrad=True)[1])
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    for copied in (copy.deepcopy(state), pickle.loads(pickle.dumps(state)), torch.load(file)):
        for key, expected in saved.items():
            assert type(copied[key]) is torch.Tensor
            assert_same(copied[key], expected)
    for key in KEYS:
        assert state[key].shape == shape
        assert state[key][3].tolist() == saved[key][3].tolist()
        assert state[key].abs().max().item() == saved[key].abs().max().item()
        assert str(saved[key]) in str(state[key])
    assert (state["exp_avg_sq"].cpu().numpy() == saved["exp_avg_sq"].cpu().numpy()).all()
    assert_same_run(
        advance(optimizer, [3]), advance(trained(AdamW, device, shape, amsgrad=True)[0], [3])
    )


def test_entries_and_their_views_stay_the_state(device):
    optimizer, state = trained(AdamW, device)
    step, row, square = state["step"], state["exp_avg"][2], state["exp_avg_sq"]
    optimizer.state_dict()
    advance(optimizer, [3])
    assert_same(row.clone(), optimizer.state_dict()["state"][0]["exp_avg"][2])
    replace_the_first(state)
    advance(optimizer, [4])
    square.fill_(3)
    assert step == 5
    assert (optimizer.state_dict()["state"][0]["exp_avg_sq"] == 3).all()


def test_a_moment_has_its_parameters_memory_format(device):
    kernel = noise(4, 20, 3, 3, dtype=torch.float32).to(device, memory_format=torch.channels_last)
    optimizer = train(AdamW([nn.Parameter(kernel)]), [0])
    [state] = optimizer.state.values()
    expected = state["exp_avg"].clone()
    for moment in (state["exp_avg"], expected):
        moment[1, 2:5] = 0
    assert state["exp_avg"].stride() == kernel.stride()
    assert_same(state["exp_avg"].contiguous(), expected.contiguous())


def test_what_a_moment_cannot_do_raises():
    _, state = trained(AdamW, "cpu")
    with pytest.raises(NotImplementedError, match="reshape a moment in place"):
        state["exp_avg"].t_()
    with pytest.raises(NotImplementedError, match="shared between processes"):
        state["exp_avg"].share_memory_()
    with pytest.raises(ValueError, match="read-only"):
        state["exp_avg_sq"].numpy()[0] = 0


@pytest.mark.parametrize(
    "reset",
    [
        lambda state: state["step"].zero_(),
        lambda state: state.update(step=0),
        lambda state: state.update(step=torch.tensor(0, device=state["exp_avg"].device)),
    ],
    ids=["in place", "number", "integer tensor"],
)
def test_the_step_may_be_reset(device, reset):
    weight = nn.Parameter(torch.zeros(2, 128, device=device))
    optimizer = AdamW([weight], lr=1)
    weight.grad = torch.zeros_like(weight)
    optimizer.step()
    reset(optimizer.state[weight])
    weight.grad += 1
    optimizer.step()
    torch.testing.assert_close(weight.detach(), -weight.grad)
    assert_same(optimizer.state[weight]["step"], torch.tensor(1.0))


def test_a_bad_step_is_refused():
    optimizer, state = trained(AdamW, "cpu")
    before = of(optimizer)[0].detach().clone()
    state["step"].fill_(-1)
    with pytest.raises(ValueError, match="a 'step' is -1"):
        optimizer.step()
    assert_same(of(optimizer)[0].detach(), before)


def test_a_deleted_entry_is_missed():
    optimizer, state = trained(AdamW, "cpu", amsgrad=True)
    del state["max_exp_avg_sq"]
    with pytest.raises(ValueError, match="has no 'max_exp_avg_sq'"):
        optimizer.step()


def test_the_step_counts_beyond_fp32():
    optimizer, state = trained(AdamW, "cpu")
    state["step"].fill_(2**24 - 1)
    optimizer.load_state_dict(advance(optimizer, range(4)).state_dict())
    assert optimizer.state_dict()["state"][0]["step"].item() == 2**24 + 3


def test_a_parameter_may_grow_with_its_state(device):
    """As a vocabulary does."""
    moves = []
    for kind in (AdamW, torch.optim.AdamW):
        optimizer, state = trained(kind, device)
        del optimizer.state[of(optimizer)[0]]
        grown = nn.Parameter(torch.zeros(10, 128, device=device))
        for key in KEYS:
            state[key] = torch.cat([state[key], torch.zeros(2, 128, device=device)])
        optimizer.param_groups[0]["params"], optimizer.state[grown] = [grown], state
        moves.append(of(advance(optimizer, [3]))[0].detach())
    assert (moves[0] - moves[1]).norm() < 0.1 * moves[1].norm()


def move_entries(state, device):
    for key, value in state.items():
        state[key] = value.to(device, copy=True)


def move_data(state, device):
    for value in state.values():
        value.data = value.data.to(device, copy=True)


@pytest.mark.parametrize("move", [move_entries, move_data])
def test_offloading_frees_the_state_and_changes_no_bit(device, move):
    optimizer, state = trained(AdamW, device, amsgrad=True)
    untouched, _ = trained(AdamW, device, amsgrad=True)
    held = weakref.ref(getattr(state["exp_avg"], state["exp_avg"].__tensor_flatten__()[0][0]))
    gc.disable()
    try:
        move(state, "cpu")
        assert held() is None
    finally:
        gc.enable()
    assert_same_state(optimizer.state_dict(), untouched.state_dict())
    assert state["exp_avg"].is_cpu
    move(state, device)
    advance(optimizer, [3])
    assert state["exp_avg"].nbytes == 8 * (128 + 4)
    assert_same_run(optimizer, advance(untouched, [3]))


def test_accelerates_wrapper():
    accelerate = pytest.importorskip("accelerate")
    optimizer, untouched = (trained(AdamW, "cpu")[0] for _ in range(2))
    wrapped = accelerate.Accelerator(cpu=True).prepare(optimizer)
    assert_same_run(advance(wrapped, [3]), advance(untouched, [3]))


@ALONE
def test_a_load_into_the_state_dict_restores_all_of_it(device, tmp_path):
    def run(steps):
        weights = parameters(device, shapes=[(3, 50), (130,), (4, 20, 3, 3)])
        weights[2].data = weights[2].data.to(memory_format=torch.channels_last)
        return train(AdamW(weights, amsgrad=True), steps)

    first, second = run(range(3)), run([7])
    dcp.save(first.state_dict(), checkpoint_id=tmp_path)
    dcp.load(second.state_dict(), checkpoint_id=tmp_path)
    assert_same_state(train(second, [3]).state_dict(), train(first, [3]).state_dict())


@ALONE
def test_a_load_into_an_older_state_dict_is_refused_until_it_is_passed_on(device, tmp_path):
    first, second = (trained(AdamW, device)[0] for _ in range(2))
    dcp.save(first.state_dict(), checkpoint_id=tmp_path)
    older = second.state_dict()
    advance(second, [3])
    dcp.load(older, checkpoint_id=tmp_path)
    for use in (second.step, second.state_dict, second.state[of(second)[0]]["exp_avg"].clone):
        with pytest.raises(RuntimeError, match="pass that state dict to load_state_dict"):
            use()
    second.load_state_dict(older)
    assert_same_state(second.state_dict(), first.state_dict())


def test_a_state_dict_costs_a_byte_until_the_next_step(device):
    optimizer, state = trained(AdamW, device)
    saved = optimizer.state_dict()["state"][0]
    assert {type(value) for value in saved.values()} == {torch.Tensor}
    assert sum(state[key].nbytes for key in KEYS) == 6 * 1024
    advance(optimizer, [3])
    assert sum(state[key].nbytes for key in KEYS) == 5 * 1024 + 8 * 4


def tracked_bytes(device):
    """What PyTorch's tracker counts as the optimizer's."""
    model = nn.Linear(1024, 128, device=device)
    optimizer, tracker = AdamW(model.parameters()), MemTracker()
    tracker.track_external(model, optimizer)
    with tracker:
        model(torch.ones(1, 1024, device=device)).sum().backward()
        optimizer.step()
    counts = tracker.get_tracker_snapshot()[model.weight.device]
    return optimizer, next(size for kind, size in counts.items() if kind == "Optstate")


def test_a_dry_run_counts_the_real_memory(device):
    real, real_bytes = tracked_bytes(device)
    with FakeTensorMode():
        fake, fake_bytes = tracked_bytes(device)
        fake.load_state_dict(fake.state_dict())
        fake.step()
        saved = fake.state_dict()
    assert fake_bytes == real_bytes == pytest.approx(5.03 * 1024 * 128, rel=0.005)

    def described(state_dict):
        states = state_dict["state"].values()
        return [{key: (x.shape, x.dtype, x.device) for key, x in s.items()} for s in states]

    assert described(saved) == described(real.state_dict())
