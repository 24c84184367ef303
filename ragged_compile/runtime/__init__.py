"""Runs a `Program`: its compiled pieces, its token buckets and its CUDA graphs."""
