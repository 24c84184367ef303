"""The CPU's linear kernels and their oracle."""
