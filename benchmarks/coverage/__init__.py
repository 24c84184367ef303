"""The coverage sweep over the model families of the installed transformers."""
