"""Rules that say what each op does with the elements that its operands lack.

A rule returns an `Effect`, which marks the elements of the result that depend on a missing one. It returns None if the
op reads missing elements, as any op without a rule is taken to do. Marking too much only costs time, while marking too
little gives a wrong value, so `tests/support/partial_samples.py` checks each rule on torch's own samples.

The rules see ops below autograd, and so also those of a backward. The passes' rule table tells which ops keep tokens
apart.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.partial.memory import Draft
from ragged_compile.passes.rules import PROPERTIES, RULES, Op, along, pointwise, reduction

NOTHING = torch.zeros((), dtype=torch.bool, device="cpu")
SWAMPS = 1e9  # An added term must be at least this large to count as a mask.
_ROUNDING_MARGIN = 8

NamedArguments = dict[str, Any]  # An op's arguments by name, with a `Draft` for each operand that lacks elements.
TableOf = Callable[[Any], Tensor]


class Effect(NamedTuple):
    """What an op's results lack, and what it takes to run the op on the drafts."""

    missing: Tensor | tuple[Tensor, ...]  # These flags broadcast to each result, or there are flags for each one.
    needs_zeros: bool = False  # The op computes with missing elements that don't count, so they must be finite.
    is_zero: Tensor | None = None  # Marks where the result is zero, though the op on the drafts may give NaN.
    # If the op only moves elements, this moves a table of its operands' elements in the same way.
    moves: Callable[[TableOf], Tensor] | None = None


EffectRule = Callable[[Any, NamedArguments], Effect | None]


def tensor_of(x: Any) -> Any:
    return x.tensor if type(x) is Draft else x


def _missing(x: Any) -> Tensor:
    return x.missing if type(x) is Draft else NOTHING


def _union(operands: Iterable[Any]) -> Tensor:
    return functools.reduce(operator.or_, [x.missing for x in operands if type(x) is Draft] or [NOTHING])


def _are_whole(*operands: Any) -> bool:
    return not any(type(x) is Draft for x in operands)


def _extremes(x: Any, flags: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the least and the largest of a whole operand's elements, among those that each flag covers."""
    x = x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64, device="cpu")
    x = x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]
    dims = [dim for dim in range(-x.ndim, 0) if x.shape[dim] > 1 and (dim < -flags.ndim or flags.shape[dim] == 1)]
    return (x.amin(dims, keepdim=True), x.amax(dims, keepdim=True)) if dims else (x, x)


def _all_equal(x: Any, number: Any, flags: Tensor) -> Tensor:
    """Tells for each flag whether `x` is known to equal `number` wherever it applies.

    On a GPU, this is the one wait.
    """
    is_complex = isinstance(x, complex) or (isinstance(x, Tensor) and x.is_complex())
    if is_complex or not _are_whole(x, number):
        return NOTHING
    least, largest = _extremes(x, flags)
    return ((least == number) & (largest == number)).cpu()


def _are_all_equal(first: Any, second: Any, flags: Tensor) -> Tensor:
    """Does what `_all_equal` does, where either operand may be the number."""
    number, x = (first, second) if getattr(tensor_of(first), "ndim", 0) == 0 else (second, first)
    return _all_equal(x, number, flags) if getattr(tensor_of(number), "ndim", 0) == 0 else NOTHING


def _pure_name(op: Any) -> str:
    """Returns the op's name, or that of its out-of-place form if it writes in place."""
    name = op.overloadpacket.__name__
    return name if name.startswith("__") else name.removesuffix("_")


# Ops on each element


def _each(op: Any, given: NamedArguments) -> Effect | None:
    """Handles a pointwise op, whose result lacks whatever any operand lacks."""
    divides = PROPERTIES.get(getattr(aten, _pure_name(op), None), Op(0)) & Op.DIVIDES
    return None if divides and _may_divide_integers(given) else Effect(_union(given.values()))


def _may_divide_integers(given: NamedArguments) -> bool:
    """Tells whether the divisor is an integer tensor that lacks elements, where the draft's zeros would raise."""
    return type(given.get("other")) is Draft and not given["other"].tensor.is_floating_point()


def _product(op: Any, given: NamedArguments) -> Effect:
    """Handles a product or an AND, in which a zero in one operand hides a missing element of the other."""
    flags = _union(operands := (given["self"], given["other"]))
    hidden = _all_equal(operands[0], 0, flags) | _all_equal(operands[1], 0, flags)
    return Effect(flags & ~hidden, needs_zeros=bool((flags & hidden).any()))


def _either(op: Any, given: NamedArguments) -> Effect:
    """Handles an OR, in which a True in one boolean operand hides a missing element of the other."""
    flags = _union(operands := (given["self"], given["other"]))
    if any(getattr(tensor_of(x), "dtype", None) != torch.bool for x in operands):
        return Effect(flags)
    return Effect(flags & ~(_all_equal(operands[0], True, flags) | _all_equal(operands[1], True, flags)))


def _linear_in_first(op: Any, given: NamedArguments) -> Effect | None:
    """Handles a quotient or an activation's backward, which is zero wherever its first operand is."""
    if _may_divide_integers(given):
        return None
    flags = _union(given.values())
    hidden = flags & _all_equal(next(iter(given.values())), 0, flags)
    return Effect(flags & ~hidden, is_zero=hidden if hidden.any() else None)


def _sum(op: Any, given: NamedArguments) -> Effect:
    """Handles a sum or a difference, in which a huge additive mask hides a missing element as a fill does."""
    flags, terms = _union(given.values()), [x for x in (given["self"], given["other"]) if type(x) is not Draft]
    is_plain_sum = given.get("alpha", 1) == 1 and len(terms) == 1 and isinstance(terms[0], Tensor)
    if not (is_plain_sum and terms[0].is_floating_point() and _is_mask_shaped(terms[0], flags)):
        return Effect(flags)
    least, largest = _extremes(terms[0], flags)
    (draft,) = (x for x in (given["self"], given["other"]) if type(x) is Draft)
    if not draft.tensor.is_floating_point():
        return Effect(flags)
    draft.memory.clean()
    # The sum must round the operand away. Its real rows stand for the missing ones here.
    precision = torch.finfo(torch.result_type(draft.tensor, terms[0])).eps
    enough = (draft.tensor.abs().amax().double() * (_ROUNDING_MARGIN / precision)).clamp(min=SWAMPS)
    hidden = ((largest <= -enough) | (least >= enough)).cpu()
    return Effect(flags & ~hidden, needs_zeros=bool((flags & hidden).any()))


def _is_mask_shaped(term: Tensor, flags: Tensor) -> bool:
    """Tells whether a term varies along the tokens. A bias doesn't, and looking at it would cost a GPU a wait."""
    return any(size > 1 and own > 1 for size, own in zip(reversed(term.shape), reversed(flags.shape), strict=False))


def _choice(condition: Any, chosen: Any, otherwise: Any) -> Effect:
    """Handles `where` and `masked_fill`, whose result lacks an element only where a missing one may be chosen."""
    flags = _union((condition, chosen, otherwise))
    # The condition doesn't matter where both choices are equal, as in the backward of a clamp.
    if type(condition) is Draft:
        return Effect(flags & ~_are_all_equal(chosen, otherwise, flags))
    always, ever = (extreme.cpu() for extreme in _extremes(condition.bool(), flags))
    return Effect(_missing(chosen) & ever | _missing(otherwise) & ~always)


def _unreduced_loss(op: Any, given: NamedArguments) -> Effect | None:
    """Handles a pointwise loss, if it has no reduction or its weight is zero at every missing element."""
    flags = _union(given.values())
    if given.get("weight") is not None and not (flags & ~_all_equal(given["weight"], 0, flags)).any():
        return Effect(NOTHING, needs_zeros=True)
    if given["reduction"] != 0:
        return None
    return _linear_in_first(op, given) if "grad_output" in given else Effect(flags)


# Ops along some axes


def _across(flags: Tensor, dims: Iterable[int]) -> Tensor | None:
    """Returns the flags with size 1 in these axes.

    Returns None if they vary along one, since the op would then mix missing elements with real ones.
    """
    if not (varying := [dim for dim in dims if flags.shape[dim] > 1]):
        return flags
    some = flags.any(varying, keepdim=True)
    return some if torch.equal(some, flags.all(varying, keepdim=True)) else None


def _along(op: Any, given: NamedArguments) -> Effect | None:
    """Handles an op that mixes elements only along the axes that it names, such as a softmax or a reduction."""
    first, *others = given.values()
    if type(first) is not Draft or any(isinstance(x, Tensor | Draft) for x in others):
        return None
    named, rank = given.get("dim", given.get("dims")), first.tensor.ndim
    dims = [dim % rank for dim in ([named] if isinstance(named, int) else named or range(rank))]
    if (flags := _across(first.missing, dims)) is None or flags.all():
        return None
    return Effect(flags if given.get("keepdim", True) else flags.squeeze(dims))


def _norm(op: Any, given: NamedArguments) -> Effect | None:
    if not _are_whole(given["weight"], given.get("bias")):
        return None
    flags = _across(given["input"].missing, range(-len(given["normalized_shape"]), 0))
    return None if flags is None else Effect(flags)


def _backward_of_rows(op: Any, given: NamedArguments) -> Effect | None:
    """Handles the backward of a softmax or a norm, to which a row whose gradient is zero adds nothing."""
    gradient, *others = given.values()
    dims = [given["dim"]] if "dim" in given else range(-len(given["normalized_shape"]), 0)
    # This case arises in attention pooling.
    if type(gradient) is Draft and op.overloadpacket.__name__ == "_softmax_backward_data":
        is_hidden = not (gradient.missing & ~_all_equal(given["output"], 0, gradient.missing)).any()
        return Effect(NOTHING, needs_zeros=True) if is_hidden and _are_whole(given["output"]) else None
    if not _are_whole(gradient, given.get("weight"), given.get("bias")):
        return None
    flags = _union(others).any(list(dims), keepdim=True)
    return None if (flags & ~_all_equal(gradient, 0, flags)).any() else Effect(NOTHING, needs_zeros=True)


def _negative_log_likelihood(op: Any, given: NamedArguments) -> Effect | None:
    scores, target = given["self"], given["target"]
    if not _are_whole(target, given["weight"]) or scores.tensor.ndim < 2:
        return None
    picked = scores.missing.any(1) & (target != given["ignore_index"]).cpu()
    if given["reduction"] == 0:
        return Effect((picked, NOTHING))
    return None if picked.any() else Effect(NOTHING)


# Matrix products


def _side_of_product(own: Any, other: Any, summed: int) -> Tensor | None:
    """Returns the result's flags that come from the operand `own`, whose axis `summed` the product sums over.

    Missing terms of a sum must all meet zeros in `other`. If they don't, this returns None.
    """
    if type(own) is not Draft:
        return NOTHING
    if (flags := _across(own.missing, [summed])) is not None:
        return flags
    terms = own.missing.any(-3 - summed, keepdim=True).mT  # These are laid out as in the other operand.
    return None if (terms & ~_all_equal(other, 0, terms)).any() else NOTHING


def _matrix_product(op: Any, given: NamedArguments) -> Effect | None:
    *added, left, right = (x for x in given.values() if isinstance(x, Tensor | Draft))
    from_left, from_right = _side_of_product(left, right, -1), _side_of_product(right, left, -2)
    if from_left is None or from_right is None:
        return None
    is_hidden = (type(left) is Draft and from_left is NOTHING) or (type(right) is Draft and from_right is NOTHING)
    return Effect(from_left | from_right | _union(added), needs_zeros=is_hidden)


def _matrix_times_vector(op: Any, given: NamedArguments) -> Effect | None:
    if type(given["vec"]) is Draft or (flags := _across(given["self"].missing, [1])) is None:
        return None
    return Effect(flags[:, 0])


# Ops that move elements


def _moving(move: Callable[[TableOf], Tensor], keeps_last_axis: bool = False) -> Effect:
    """Returns the effect of an op that only moves elements, by moving the flags in the same way."""

    def flags_of(x: Any) -> Tensor:
        return _missing(x)[(None,) * (tensor_of(x).ndim - _missing(x).ndim)]

    return Effect(move(flags_of), moves=move if keeps_last_axis else None)


def _spread(table: Tensor, like: Tensor, dims: Iterable[int]) -> Tensor:
    """Expands the table to the tensor's full size in these axes."""
    sizes = list(table.shape)
    for dim in dims:
        sizes[dim] = like.shape[dim]
    return table.expand(sizes)


def _join(op: Any, given: NamedArguments) -> Effect:
    stacks, dim = op.overloadpacket is aten.stack, given["dim"]
    parts = [x for x in given["tensors"] if stacks or tensor_of(x).shape != (0,)]  # `cat` skips empty vectors.
    rank = tensor_of(parts[0]).ndim

    def move(table_of: TableOf) -> Tensor:
        tables = list(map(table_of, parts))
        dims = [at for at in range(rank) if any(t.shape[at] != 1 for t in tables) or (not stacks and at == dim % rank)]
        return op([_spread(table, tensor_of(x), dims) for table, x in zip(tables, parts, strict=True)], dim)

    return _moving(move, keeps_last_axis=not stacks and dim % rank != rank - 1)


def _select_along(op: Any, given: NamedArguments) -> Effect | None:
    x, dim, index = given["self"], given["dim"], given["index"]
    if type(index) is Draft:
        return None

    def move(table_of: TableOf) -> Tensor:
        table = table_of(x)
        return table if table.shape[dim] == 1 else table.index_select(dim, index.cpu())

    return _moving(move, keeps_last_axis=dim % x.tensor.ndim != x.tensor.ndim - 1)


def _gather(op: Any, given: NamedArguments) -> Effect | None:
    x, dim, index = given["self"], given["dim"], given["index"]
    if type(index) is Draft or index.ndim != x.tensor.ndim:
        return None
    if x.missing.shape[dim] == 1:
        return Effect(x.missing[tuple(slice(size) for size in index.shape)])
    return Effect(x.missing.expand(x.tensor.shape).gather(dim, index.cpu()))


def _scatter(op: Any, given: NamedArguments) -> Effect | None:
    """Handles a scatter whose missing indices can't matter, as each only adds a zero, or puts one among zeros.

    The first is a masked count of an expert's tokens, and the second is the backward of a maximum.
    """
    x, index, source = given["self"], given["index"], given.get("src")
    if type(index) is not Draft or source is None or not _are_whole(x, source) or given.get("reduce"):
        return None
    adds = _pure_name(op) == "scatter_add" and source.shape == index.tensor.shape and x.numel()
    if adds and not (index.missing & ~_all_equal(source, 0, index.missing)).any():
        return Effect(NOTHING, needs_zeros=True)
    flags, sizes = _across(index.missing, [given["dim"]]), list(index.tensor.shape)
    sizes[given["dim"]] = x.shape[given["dim"]]
    if flags is None or source.shape != index.tensor.shape or list(x.shape) != sizes:
        return None
    is_hidden = not (flags & ~(_all_equal(x, 0, flags) & _all_equal(source, 0, flags))).any()
    return Effect(NOTHING, needs_zeros=True) if is_hidden else None


def _pad(op: Any, given: NamedArguments) -> Effect:
    x, widths = given["self"], given["pad"]
    dims = [-1 - at // 2 for at, width in enumerate(widths) if width]
    return Effect(op(_spread(x.missing, x.tensor, dims), widths, False))


def _repeat(op: Any, given: NamedArguments) -> Effect:
    flags, times = given["self"].missing, given["repeats"]
    flags = flags[(None,) * (len(times) - flags.ndim)]
    is_spelled_out = [size > 1 for size in flags.shape]
    return Effect(op(flags, [count if varies else 1 for count, varies in zip(times, is_spelled_out, strict=True)]))


def _indexed_flags(x: Any, indices: Sequence[Any]) -> tuple[Tensor, list[Tensor | None]]:
    """Returns the flags, at full size in each axis that is indexed, and the indices on the host."""
    dims, dim = list[int](), 0
    for index in indices:
        count = index.ndim if index is not None and index.dtype in (torch.bool, torch.uint8) else 1
        dims += [] if index is None else range(dim, dim + count)
        dim += count
    return _spread(x.missing, x.tensor, dims), [index if index is None else index.cpu() for index in indices]


def _index(op: Any, given: NamedArguments) -> Effect | None:
    return Effect(op(*_indexed_flags(given["self"], given["indices"]))) if _are_whole(*given["indices"]) else None


def _index_put(op: Any, given: NamedArguments) -> Effect | None:
    if not _are_whole(given["values"], *given["indices"]):
        return None
    flags, indices = _indexed_flags(given["self"], given["indices"])
    return Effect(flags if given["accumulate"] else aten.index_put(flags, indices, NOTHING))


def _masked_select(op: Any, given: NamedArguments) -> Effect | None:
    flags = _missing(given["self"])
    selects_a_missing_one = (flags & ~_all_equal(given["mask"], False, flags)).any()
    return None if selects_a_missing_one or type(given["mask"]) is Draft else Effect(NOTHING)


def _pack_for_recurrence(op: Any, given: NamedArguments) -> Effect | None:
    x, lengths = given["input"], given["lengths"]
    if type(lengths) is Draft:
        return None
    flags = (x.missing if given["batch_first"] else x.missing.transpose(0, 1)).unsqueeze(-1).flatten(2).any(2)
    taken = torch.arange(x.tensor.shape[int(given["batch_first"])], device="cpu") < lengths[:, None]
    return None if (flags & taken).any() else Effect(NOTHING)


def _copy(op: Any, given: NamedArguments) -> Effect:
    source = given["self"] if "src" not in given else given["src"]
    return _moving(lambda table_of: table_of(source), keeps_last_axis=op is aten.clone.default)


def _fill(op: Any, given: NamedArguments) -> Effect | None:
    return Effect(NOTHING) if _are_whole(given.get("value")) else None


_FAMILIES: list[tuple[EffectRule, str]] = [
    (_copy, "clone _to_copy copy"),
    (_fill, "fill zero"),
    (_product, "mul bitwise_and logical_and"),
    (_either, "bitwise_or logical_or"),
    (_sum, "add sub"),
    (_linear_in_first, "div threshold_backward tanh_backward sigmoid_backward gelu_backward silu_backward"),
    (_linear_in_first, "elu_backward leaky_relu_backward softplus_backward hardtanh_backward"),
    (lambda op, given: _choice(given["condition"], given["self"], given["other"]), "where"),
    (lambda op, given: _choice(given["mask"], given["value"], given["self"]), "masked_fill"),
    (_unreduced_loss, "mse_loss mse_loss_backward smooth_l1_loss binary_cross_entropy_with_logits"),
    (_along, "_softmax _log_softmax"),
    (_norm, "native_layer_norm _fused_rms_norm"),
    (_backward_of_rows, "_softmax_backward_data _log_softmax_backward_data native_layer_norm_backward"),
    (_negative_log_likelihood, "nll_loss_forward nll_loss2d_forward"),
    (_matrix_product, "mm addmm bmm baddbmm"),
    (_matrix_times_vector, "mv"),
    (_join, "cat stack"),
    (_select_along, "index_select"),
    (_gather, "gather"),
    (_scatter, "scatter scatter_add"),
    (_pad, "constant_pad_nd"),
    (_repeat, "repeat"),
    (_index, "index"),
    (_index_put, "index_put"),
    (_masked_select, "masked_select"),
    (_pack_for_recurrence, "_pack_padded_sequence"),
]
_BY_NAME = {name: rule for rule, names in _FAMILIES for name in names.split()}
# These take only the shape and the type of their operand `self`.
_SHAPE_ONLY = """empty_like zeros_like ones_like full_like rand_like randn_like randint_like
new_empty new_empty_strided new_zeros new_ones new_full nll_loss_backward nll_loss2d_backward"""
SHAPE_ONLY = frozenset(getattr(aten, name) for name in _SHAPE_ONLY.split())


@functools.cache
def rule_of(op: Any) -> EffectRule | None:
    """Returns the rule for an op, or None if the op has none and so needs its operands whole."""
    schema = _compat.schema(op)
    written = [each.name for each in schema.arguments if each.is_write]
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or written not in ([], ["self"]):
        return None
    if any(each.type != torch.TensorType.get() for each in schema.returns):  # `equal` is one such op.
        return None
    family = RULES.get(getattr(aten, name := _pure_name(op), None))
    if name in _BY_NAME:
        return _BY_NAME[name]
    if family is pointwise or torch.Tag.pointwise in op.tags:
        return _each
    return _along if family in (reduction, along("dim"), along("dims")) else None
