"""Finds each value's *need*: the rows of it that something reads. This is what makes packing sound."""
