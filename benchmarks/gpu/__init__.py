"""The GPU benchmark. `make gpu-check` runs it."""
