"""What we know about transformers: its models, its `generate` and its caches. Nothing here imports the library."""
