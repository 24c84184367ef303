"""torch's CUDA build on the null GPU: `make test-cuda`. No value is checked here."""
