"""Compares a packed run with the model's own ops, for the option `check` and for the tools."""
