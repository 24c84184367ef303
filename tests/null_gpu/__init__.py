"""A null GPU: torch's real CUDA build, over stand-ins for the driver, the runtime and cuBLAS. See docs/gpu.md."""
