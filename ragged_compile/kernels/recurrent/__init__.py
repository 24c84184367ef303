"""The kernels of the gated delta rule and the causal convolution, and their oracles."""
