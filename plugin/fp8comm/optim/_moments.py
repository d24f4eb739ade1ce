"""The memory of one parameter's moments on this rank."""

import torch

from fp8comm import _C
from fp8comm._compat.autograd import version_of
from fp8comm._compat.dtensor import local_of, set_local
from fp8comm._compat.tracing import is_fake
from fp8comm.optim._shards import is_wrapper, placed_as

MOMENT, SQUARE, MAX_SQUARE = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"

# The columns of a group of "block" scaling, which the first moment has.
_BLOCK = _C.SCALE_GROUPS["block"][1]


def wide_dtype(key: str, shape: torch.Size) -> torch.dtype:
    # FSDP1, whose parameters are all vectors, demands one dtype of both moments.
    return torch.bfloat16 if key == MOMENT and len(shape) >= 2 else torch.float32


def _narrow_zeros(square: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A first moment, and its scales if it is in FP8."""
    if square.dim() < 2:
        return square.new_zeros(square.shape, dtype=torch.bfloat16), None
    blocks = -(-square.numel() // _BLOCK)
    return square.new_zeros(square.shape, dtype=torch.uint8), square.new_zeros(blocks)


def _encode(
    values: torch.Tensor, square: torch.Tensor, first: torch.Tensor, scales: torch.Tensor | None
) -> None:
    if scales is None:
        first.copy_(values)
    elif not is_fake(first):
        dtype = torch.float32 if values.dtype == torch.float64 else values.dtype
        _C.encode_moment(values.to(first.device, dtype).contiguous(), square, first, scales)


# The first moment, its scales, the second moment and its maximum.
Operands = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor | None]


class _StateDictView:
    """A moment's memory as state dicts hold it. It notices what is written through them."""

    __slots__ = ("_accepted_version", "_placed", "_shard")

    def __init__(self, parameter: torch.Tensor, shard: torch.Tensor) -> None:
        # `data` has a version of its own, and a DTensor counts its writes apart from its shard's.
        self._shard = shard.data
        self._placed = placed_as(parameter, self._shard)
        self.accept_writes()

    def tensor(self) -> torch.Tensor:
        """A new object with the same versions, so that its holder may rebind it."""
        tensor = self._placed.detach()
        if local_of(tensor) is not tensor:
            set_local(tensor, self._shard.detach())
        return tensor

    def was_written(self) -> bool:
        return version_of(self._placed) + version_of(self._shard) != self._accepted_version

    def accept_writes(self) -> None:
        self._accepted_version = version_of(self._placed) + version_of(self._shard)


class Moments:
    """One parameter's moments, in one of two forms. Unless written, they convert without loss.

    Narrow, they are as the kernel takes them. The first moment's codes may then depend on the
    second moment, so neither may be written. Wide, they are the plain tensors of a state dict.
    A write or a state dict widens them, and the next step narrows them again.
    """

    # A step visits thousands of these, and its time is mostly that of reaching them in memory.
    __slots__ = (
        "_views",
        "device",
        "has_max",
        "held",
        "is_fake",
        "operands",
        "place",
        "scales",
        "shape",
        "square_view",
        "strides",
    )

    # Tensors that were made in inference mode could not be written outside it.
    @torch.inference_mode(False)
    def __init__(self, shard: torch.Tensor, amsgrad: bool) -> None:
        self.device, self.is_fake = shard.device, is_fake(shard)
        # Parameters with the same place share a launch. A string is quick to look up.
        self.place = f"{self.device}{', fake' if self.is_fake else ''}"
        # A wrapper subclass's own factories may give another wrapper.
        plain = torch.empty(0, device=shard.device) if is_wrapper(shard) else shard
        self.has_max = amsgrad
        keys = (SQUARE, MAX_SQUARE) if amsgrad else (SQUARE,)
        squares = {key: plain.new_zeros(shard.shape, dtype=torch.float32) for key in keys}
        self._hold_narrow(*_narrow_zeros(squares[SQUARE]), squares)
        # The wide form has the parameter's strides, which torch's fused step relies on.
        like = self.held[SQUARE] if shard.is_contiguous() else torch.empty_like(shard)
        self.shape, self.strides = like.shape, like.stride()
        self._views: dict[str, _StateDictView] = {}
        self.square_view: _StateDictView | None = None

    def _hold_narrow(
        self, first: torch.Tensor, scales: torch.Tensor | None, squares: dict[str, torch.Tensor]
    ) -> Operands:
        self.held, self.scales = squares | {MOMENT: first}, scales
        # None while they are wide.
        self.operands: Operands | None = first, scales, squares[SQUARE], squares.get(MAX_SQUARE)
        return self.operands

    @torch.inference_mode(False)
    def read(self, key: str) -> torch.Tensor:
        """The wide tensor. While they are narrow it may be a copy, and must not be written."""
        self._check_views()
        values, dtype = self.held[key], wide_dtype(key, self.shape)
        if self.operands is None:
            return values
        if key == MOMENT and self.scales is not None:
            codes, values = values, torch.empty_like(values, dtype=dtype)
            if not self.is_fake:
                _C.decode_moment(codes, self.scales, self.held[SQUARE], values)
        if values.stride() == self.strides:
            return values.to(dtype)
        return values.new_empty_strided(self.shape, self.strides, dtype=dtype).copy_(values)

    def set_first(self, values: torch.Tensor) -> None:
        """Sets the first moment. They must be narrow, and the second moment already set."""
        _encode(values, self.held[SQUARE], self.held[MOMENT], self.scales)

    def widen(self) -> None:
        self.held = {key: self.read(key) for key in self.held}
        self.scales = self.operands = None

    @torch.inference_mode(False)
    def narrow(self) -> Operands:
        self._check_views()
        return self.operands or self._encoded()

    def _encoded(self) -> Operands:
        wide = self.held
        squares = {key: wide[key].contiguous() for key in wide if key != MOMENT}
        first, scales = _narrow_zeros(squares[SQUARE])
        _encode(wide[MOMENT], squares[SQUARE], first, scales)
        operands = self._hold_narrow(first, scales, squares)
        self._views = {
            key: view for key, view in self._views.items() if self.held[key] is wide[key]
        }
        self.square_view = self._views.get(SQUARE)
        return operands

    @torch.inference_mode(False)
    def lend(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        """The tensors for a state dict, into which a checkpoint may be loaded in place."""
        self.widen()
        for key in self.held.keys() - self._views.keys():
            self._views[key] = _StateDictView(parameter, self.held[key])
        self.square_view = self._views[SQUARE]
        return {key: view.tensor() for key, view in self._views.items()}

    def _check_views(self) -> None:
        """After a step, an older state dict shares the second moment but no longer the first."""
        if self.square_view is None or not self.square_view.was_written():
            return
        if MOMENT not in self._views or not self._views[MOMENT].was_written():
            raise RuntimeError(
                f"AdamW: a state dict's {SQUARE!r} of shape {list(self.shape)} was written "
                f"in place, but not the optimizer's {MOMENT!r}, as when a step came between "
                "state_dict() and the write; pass that state dict to load_state_dict()"
            )
        for view in self._views.values():
            view.accept_writes()
