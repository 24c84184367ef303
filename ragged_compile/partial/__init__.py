"""Partial tensors: outputs whose padding positions are computed only if something reads them.

A graph runs on the rows that its masks show, and hands out a `Partial` in place of an output that lacks the others.
That holds a *draft* with zeros in the missing rows, flags that tell which those are, and a *recipe* that can *finish*
it, which is to compute those rows. A *watched* tensor has all its rows, and only notes whether its padding is read.

`tensor` intercepts each op, `dispatch` runs it, `rules` says what it does with missing elements, and `memory` keeps the
flags. `recipe` holds what finishing needs, `finish` runs it, and `weights` steps in before that can go stale. `habit`
learns from reads. `arguments` checks a graph's partial arguments, `source` makes the recipe of its outputs, and
`outputs` wraps them.
"""
