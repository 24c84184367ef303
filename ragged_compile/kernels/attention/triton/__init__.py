"""The attention kernels that are written in Triton, and the code that launches them."""
