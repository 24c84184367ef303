"""A differential fuzzer: random models, compiled and eager. `python -m tests.fuzz --help`"""
