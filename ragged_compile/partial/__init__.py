"""Partial tensors: outputs whose padding positions are computed only if something reads them.

A graph runs on the rows that its masks show, and hands out a `Partial` in place of an output that lacks the others.
That holds a *draft* with zeros in the missing rows, flags that tell which those are, and a *recipe* that finishes it.

`tensor` intercepts each op, `rules` says what the op does with missing elements, and `memory` keeps the flags.
`recipe` holds what finishing needs, `finish` runs it, and `weights` steps in before that can go stale.
`habit` learns from reads, and `source` makes the partial tensors of one call.
"""
