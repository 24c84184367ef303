"""Proves and times the GPU path on a CUDA machine: python -m gpu_check --help"""
