"""Finds which rows of each value are read. This is what makes packing sound."""
