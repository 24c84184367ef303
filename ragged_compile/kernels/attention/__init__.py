"""The attention kernels and their oracle."""
