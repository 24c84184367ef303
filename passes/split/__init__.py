"""Cuts the packed graph into parts, and writes them out as a `Program`."""
