"""The lean call: planned on the device, with one read, one replay, and a few fused launches around it."""
