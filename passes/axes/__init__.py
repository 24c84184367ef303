"""Finds where each tensor keeps its tokens."""
