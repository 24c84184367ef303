"""Private. The FX passes, from Dynamo's graph to a packed and split one. They hold no run-time state."""
