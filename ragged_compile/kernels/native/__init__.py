"""Runs a CPU's pieces in C++, each from one call."""
