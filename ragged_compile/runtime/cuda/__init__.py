"""Runs a program under CUDA graphs, which are captured for a few token counts and replayed."""
