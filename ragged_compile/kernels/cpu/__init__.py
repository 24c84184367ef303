"""The CPU's kernels for per-token work: our C++, with its build, and the linear layers of torch's libraries."""
