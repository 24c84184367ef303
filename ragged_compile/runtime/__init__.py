"""Private. Runs a split graph: compiled pieces, token buckets and CUDA graphs."""
