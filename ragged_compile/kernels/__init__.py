"""The kernels of attention, CPU pieces, experts and recurrences, and the registry that chooses among them."""
