"""The mixers: the ops whose result for one token reads other tokens. Only `pipeline` knows which there are."""
