"""The ways to run a stretch: as one CUDA graph, as a graph for each piece, or eagerly."""
