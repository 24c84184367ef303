"""Works out what each attention mask means: which tokens are padding, and which keys each query may see."""
