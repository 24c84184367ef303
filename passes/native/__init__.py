"""Turns a CPU graph's pieces into programs for the C++ kernels."""
