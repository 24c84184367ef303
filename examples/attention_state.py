"""Ragged attention for tokens that you packed yourself: plan once per batch, run once per layer."""

import torch
import torch.nn.functional as F

import ragged_compile


def main():
    state = ragged_compile.AttentionState(num_heads=4, head_dim=32, causal=True)
    state.plan([0, 5, 25, 26])  # three sequences, of 5, 20 and 1 tokens
    q, k, v = torch.randn(3, 26, 4, 32)
    out = state.run(q, k, v)

    second = (x[5:25].transpose(0, 1) for x in (q, k, v))
    alone = F.scaled_dot_product_attention(*second, is_causal=True).transpose(0, 1)
    print("the second sequence matches:", torch.allclose(out[5:25], alone, atol=1e-5))


if __name__ == "__main__":
    main()
