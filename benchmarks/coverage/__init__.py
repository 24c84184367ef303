"""The coverage sweeps: over transformers' families, and over models from other libraries."""
