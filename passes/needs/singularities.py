"""Tells which ops may give an infinity or a NaN, or such a gradient, though their operands are finite.

In training, such an op must not meet the wrong values that unneeded rows hold.
"""

import math
import operator

from torch import fx

from ragged_compile._compat import SAFE_SOFTMAX, aten
from ragged_compile.ops.dropout import drop
from ragged_compile.passes.graph.nodes import arguments, number, packet, tensor_of
from ragged_compile.passes.rules import Op, is_a

_LINEAR = Op.MOVES | Op.MATMUL | Op.INDEXES | Op.KEEPS_ZEROS
_REGULAR = (
    *(aten.add, aten.sub, aten.rsub, aten.sum, aten.mean, aten.cumsum, aten.square, aten.linalg_vector_norm),
    *(aten.max, aten.min, aten.amax, aten.amin, aten.maximum, aten.minimum, aten.topk, aten.sort),
    *(aten.clamp, aten.clamp_min, aten.clamp_max, aten.abs, aten.leaky_relu, aten.elu),
    *(aten.sigmoid, aten.log_sigmoid, aten.softplus, aten.softmax, SAFE_SOFTMAX, aten.log_softmax, aten.logsumexp),
    *(aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss, aten.binary_cross_entropy_with_logits),
)


def may_be_singular(node: fx.Node, computed: set[fx.Node]) -> bool:
    """Returns whether wrong values in the activations, which are `computed`, could bring the node to such a point."""
    op, args = packet(node), arguments(node)
    if node.target in (operator.getitem, drop):
        return False
    if op in (aten.masked_fill, aten.where):
        # A condition on wrong values may fill a whole row with -inf, whose softmax is NaN.
        condition = args[op is aten.masked_fill]
        return condition in computed and any(math.isinf(number(item) or 0) for item in args)
    if op is aten.div:
        return args[1] in computed
    if op is aten.pow:
        return number(args[1]) not in (1, 2, 3)
    dtype = tensor_of(node).dtype
    return (dtype.is_floating_point or dtype.is_complex) and not (is_a(node, _LINEAR) or op in _REGULAR)
