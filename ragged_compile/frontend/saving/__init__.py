"""Saved programs: what a model has compiled, in a form that another process can take up without tracing."""
