"""Rewrites one step of a recurrent layer as ops that keep the sequences apart, so that a decode step can pack them.

conv1d(window, w, groups=channels)   ->   the sum over t of window[:, :, t : t + n] * w[:, :, t]
gated_delta(q, k, v, g, beta, state) ->   one step of the rule in `kernels/recurrent/delta_rule.py`
"""

import functools

import torch
from torch import fx

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.ops import recurrent
from ragged_compile.passes.graph.nodes import Builder, argument, arguments, operand, packet, replace, shape, value

_MOST_TAPS = 8


def _fixed_features(node: fx.Node) -> list[int]:
    """Returns the sizes after the first as ints, which makes Dynamo guard on them. A state's sizes never change."""
    return [int(size) for size in value(node).shape[1:]]


def _is_short_convolution(node: fx.Node) -> bool:
    """Returns whether the node is a depthwise `conv1d` with few taps, over a window that gives one or two columns."""
    if packet(node) is not aten.conv1d or len(shape(node)) != 3:
        return False
    settings = [set(_compat.tree_leaves(argument(node, name))) for name in ("stride", "dilation", "padding")]
    (channels, inputs, taps), width = shape(operand(node, 1)), _compat.size_hint(value(operand(node)).shape[2])
    is_depthwise = inputs == 1 and argument(node, "groups") == channels
    is_plain = settings == [{1}, {1}, {0}]
    return is_plain and is_depthwise and isinstance(taps, int) and width <= taps + 1 <= _MOST_TAPS + 1


def _spell_convolution(node: fx.Node, build: Builder) -> None:
    dtype, (channels, width), taps = value(node).dtype, _fixed_features(operand(node)), shape(operand(node, 1))[2]
    window, weight = (build.cast(x, torch.promote_types(dtype, torch.float32)) for x in arguments(node)[:2])
    terms = [
        build.call(
            aten.mul.Tensor,
            build.call(aten.slice.Tensor, window, 2, tap, tap + width - taps + 1),
            build.call(aten.select.int, weight, 2, tap),
        )
        for tap in range(taps)
    ]
    terms += [build.reshape(bias, [channels, 1]) for bias in [argument(node, "bias")] if bias]
    _take_over(node, build.cast(functools.reduce(functools.partial(build.call, aten.add.Tensor), terms), dtype))


def _spell_delta_rule(node: fx.Node, build: Builder) -> None:
    *inputs, state, normalize = arguments(node)
    (sequences, _, heads, size), dtype = shape(inputs[2]), value(node)[1].dtype
    mul, add = (functools.partial(build.call, op) for op in (aten.mul.Tensor, aten.add.Tensor))
    sizes = [[sequences, shape(x)[2], 1, (*shape(x), 1)[3]] for x in inputs]  # [sequences, heads, 1, features]
    q, k, v, g, beta = (build.reshape(build.cast(x, dtype), own) for x, own in zip(inputs, sizes, strict=True))
    if normalize:
        lengths = [add(build.call(aten.sum.dim_IntList, mul(x, x), [3], True), 1e-6) for x in (q, k)]
        q, k = (mul(x, build.call(aten.rsqrt.default, length)) for x, length in zip((q, k), lengths, strict=True))
    (key_size, _), group = _fixed_features(state)[1:], heads // shape(k)[1]
    q, k = (build.repeat_each(x, 1, group) for x in (mul(q, key_size**-0.5), k))
    state = mul(build.cast(state, dtype), build.call(aten.exp.default, g))
    change = mul(beta, build.call(aten.sub.Tensor, v, build.call(aten.matmul.default, k, state)))
    state = add(state, mul(build.reshape(k, [sequences, heads, key_size, 1]), change))
    out = build.cast(build.call(aten.matmul.default, q, state), value(inputs[2]).dtype)
    results = build.reshape(out, [sequences, 1, heads, size]), state
    for item in list(node.users):
        _take_over(item, results[arguments(item)[1]])
    node.graph.erase_node(node)


def _take_over(old: fx.Node, new: fx.Node) -> None:
    """Replaces `old` with `new`, and keeps the marks that `old` has as an output of the graph."""
    new.meta |= {mark: old.meta[mark] for mark in ("contiguous_output", "is_stored") if mark in old.meta}
    replace(old, new)


def spell_out_steps(build: Builder) -> None:
    for node in list(build.graph.nodes):
        if _is_short_convolution(node):
            _spell_convolution(node, build.before(node))
        elif node.target is recurrent.gated_delta and argument(node, "state") is not None:
            _spell_delta_rule(node, build.before(node))
