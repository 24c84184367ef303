"""What the passes share: helpers that read and insert nodes or follow gradients, and the interface of a mixer."""
