"""The ways to run a program that only a CPU has: C++ pieces, frozen weights and shared prefixes."""
