"""The FX passes, which turn Dynamo's graph into a `Program` that runs on packed tokens. They hold no run-time state."""
