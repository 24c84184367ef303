"""Lets needs cross a graph break: the layers' work waits, and the call's graphs then run joined into one.

graph 1: logits = layers(x); bad = labels.max() >= V      now: bad      waits: layers
graph 2: loss = cross_entropy(logits, labels)                           waits: the loss
the call returns, or something reads a value                            runs: both, as one graph
"""
