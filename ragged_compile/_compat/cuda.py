"""The ATen ops of flash and memory-efficient attention, and torch's state around a CUDA graph capture."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile._compat import patches

_FLASH_INTO: Any = getattr(torch.ops.aten, "_flash_attention_forward_no_dropout_inplace", None)


def varlen_flash_attention(
    qkv: Sequence[Tensor], offsets: Sequence[Tensor], longest: Sequence[int], scale: float,
    causal: bool = False, window: tuple[int, int] | None = None, out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns flash attention's output, and its log-sum-exp as [heads, tokens].

    It calls the ATen op, since the public `varlen_attn` differs between releases. From torch 2.13 on, the output is
    written into `out`, if that is given.
    """
    (left, right), arguments = window or (None, None), (*qkv, *offsets, *longest, 0.0, causal, False)
    settings = {"scale": scale, "window_size_left": left, "window_size_right": right}
    if out is not None and _FLASH_INTO is not None:
        return out, _FLASH_INTO.default(out, *arguments, **settings)
    return torch.ops.aten._flash_attention_forward.default(*arguments, **settings)[:2]


def varlen_flash_backward(
    results: Sequence[Tensor], qkv: Sequence[Tensor], offsets: Sequence[Tensor], longest: Sequence[int], scale: float,
    causal: bool, window: tuple[int, int] | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the gradients of q, k and v. `results` are the output's gradient, the output and the log-sum-exp."""
    (gradient, out, lse), (left, right) = results, window or (None, None)
    no_dropout = torch.zeros(2, dtype=torch.uint64, device=out.device), out.new_empty(0, dtype=torch.uint64)
    return torch.ops.aten._flash_attention_backward.default(
        gradient, *qkv, out, lse, *offsets, *longest, 0.0, causal, *no_dropout,
        scale=scale, window_size_left=left, window_size_right=right,
    )  # fmt: skip


class EfficientAttention(NamedTuple):
    """One problem for torch's memory-efficient attention, with operands of [tokens, heads, size].

    Its log-sum-exps are [segments, heads, longest], with the last axis rounded up to a multiple of 32.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    offsets: Sequence[Tensor]
    longest: Sequence[int]
    is_causal: bool  # A segment's last query lines up with its last key.
    scale: float
    window: int | None

    @property
    def _mask_type(self) -> int:
        return 2 if self.is_causal else 0  # These are `CausalFromBottomRight` and `NoCustomMask`.

    def forward(self, with_lse: bool) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch.ops.aten._efficient_attention_forward.default(
            self.q[None], self.k[None], self.v[None], None, *self.offsets, *self.longest, 0.0, self._mask_type,
            with_lse, scale=self.scale, window_size=self.window,
        )  # fmt: skip
        return out[0], lse

    def backward(self, d_out: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        """Returns the gradients of q, k and v."""
        no_seed = torch.empty((), dtype=torch.int64)
        gradients = torch.ops.aten._efficient_attention_backward.default(
            d_out.contiguous()[None], self.q[None], self.k[None], self.v[None], None, out.contiguous()[None],
            *self.offsets, *self.longest, lse, 0.0, no_seed, no_seed, self._mask_type, False,
            scale=self.scale, window_size=self.window,
        )  # fmt: skip
        return [gradient[0] for gradient in gradients[:3]]


def abandon_capture(device: torch.device, pool: Any) -> None:
    """Stops the allocator from routing to a failed capture's pool, which it goes on doing before torch 2.13."""
    with contextlib.suppress(RuntimeError, AttributeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


def holding_device_syncs(lock: Any) -> contextlib.AbstractContextManager[None]:
    """Makes each wait for the whole device take `lock` first, until the block ends.

    Such a wait fails during any thread's capture, and ruins that capture.
    """

    def held(original: Callable[..., Any], *arguments: Any) -> Any:
        with lock:
            return original(*arguments)

    return patches.DEVICE_SYNCS.applied(lambda original: functools.partial(held, original))


@contextlib.contextmanager
def sparing_the_generator(device: torch.device) -> Iterator[None]:
    """Shields the default generator while a capture that draws no random numbers begins.

    Before torch 2.13, a capture marks that generator as captured. Other threads' draws then raise, and after a failed
    capture all draws do. This gives torch a copy to mark.
    """
    if torch.__version__ >= "2.13":
        yield
        return
    generator = torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)


# The public forms of the next two take ten times as long.


def current_device() -> int:
    return torch._C._cuda_getDevice()


def current_stream_id(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def spin(cycles: int) -> None:
    """Keeps the current stream busy for this many of the GPU's clock cycles."""
    torch.cuda._sleep(cycles)


def _are_at(values: list[Any], addresses: list[Any], slots: list[int]) -> bool:
    return all([values[slot].data_ptr() == addresses[slot] for slot in slots])


# It tells whether the tensor in each of those slots has that slot's address. CUDA builds have it in C++.
are_at: Callable[..., bool] = getattr(torch._C, "_tensors_data_ptrs_at_indices_equal", _are_at)
