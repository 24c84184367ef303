"""Shared by the tests and by gpu_check."""
