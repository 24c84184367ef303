"""Private. The kernels, and the registry that chooses among them."""
