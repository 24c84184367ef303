"""Windowed and chunked attention beside padded SDPA and FlexAttention: python -m benchmarks.long_windows"""

import functools
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import ragged_compile
from benchmarks.timing import interleave, ratio

SPAN, HEADS, HEAD_DIM = 256, 4, 64
Rule = Callable[[Tensor, Tensor], Tensor]
RULES: dict[str, Rule] = {
    "window": lambda query, key: (key <= query) & (query - key < SPAN),
    "chunks": lambda query, key: (key <= query) & (query // SPAN == key // SPAN),
}


def padded(rule: Rule, x: Tensor, keep: Tensor) -> Tensor:
    heads, column = x.transpose(1, 2), torch.arange(x.shape[1])
    mask = keep[:, None, None, :] & rule(column[:, None], column[None, :])
    return F.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2)


def flex(rule: Rule, x: Tensor, keep: Tensor) -> Callable[[], Tensor]:
    """Its block mask is built ahead, and isn't timed."""
    rows, width = keep.shape
    blocks = create_block_mask(lambda b, h, q, k: keep[b, k] & keep[b, q] & rule(q, k), rows, None, width, width, "cpu")
    heads, compiled = x.transpose(1, 2), torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(heads, heads, heads, block_mask=blocks).transpose(1, 2)


@torch.no_grad()
def main() -> None:
    for name, rule in RULES.items():
        packed = ragged_compile.compile(functools.partial(padded, rule), strict=True)
        runs = {}
        for width in (2048, 4096, 8192):
            x, keep = (
                torch.randn(2, width, HEADS, HEAD_DIM),
                torch.arange(width) < torch.tensor([[width], [width // 4]]),
            )
            runs[f"ragged_compile, {width}"] = functools.partial(packed, x, keep)
        runs |= {
            "padded SDPA, 8192": functools.partial(padded, rule, x, keep),
            "FlexAttention, 8192": flex(rule, x, keep),
        }
        *_, ours, expected, theirs = (run() for run in runs.values())
        torch.testing.assert_close((ours[keep], theirs[keep]), (expected[keep],) * 2, atol=1e-4, rtol=1e-4)
        times = interleave(runs, 5)
        for label, each in times.items():
            relative = ratio(times, label, "ragged_compile, 8192")
            print(f"{name:8}{label:24}{1000 * statistics.median(each):7.0f} ms{relative:7.2f} of ours at 8192")


if __name__ == "__main__":
    main()
