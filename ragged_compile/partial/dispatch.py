"""Runs one ATen op on partial tensors: on their drafts where a rule allows that, and else after finishing them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile import _compat
from ragged_compile._compat import aten
from ragged_compile.core.rounding import tolerance_for
from ragged_compile.ops.host_transfer import to_device
from ragged_compile.partial import rules
from ragged_compile.partial.finish import finish_unread, read
from ragged_compile.partial.granules import Geometry, Table, is_dense, whole_memory
from ragged_compile.partial.habit import Origin
from ragged_compile.partial.memory import Draft, Memory, Moves
from ragged_compile.partial.recipe import Recipe, RecipeResult, copy_of, is_small
from ragged_compile.partial.rules import Effect, NamedArguments, tensor_of

LEAST_COPY_LIMIT = 1 << 20  # An operand of up to this many bytes, or as large as the result, is copied for its recipe.
LONGEST_CHAIN = 2048  # A tensor at the end of a longer chain of recipes than this is finished at once.
_NOT_FLAGGED = torch.full((), -1, device="cpu")

MakePartial = Callable[[Tensor, Memory], Tensor]


class DraftHolder(Tensor):
    """The base class of `Partial`, with the part of it that this module needs."""

    draft: Tensor
    memory: Memory

    def as_operand(self) -> Draft | Tensor:
        """Returns this tensor as a rule sees it: a `Draft`, or a plain tensor if this view lacks nothing."""
        if self.memory.is_whole:
            return self.draft
        missing = self.memory.missing.seen_by(self.draft)
        return Draft(self.draft, self.memory, missing) if missing.any() else self.draft


def _mapped(function: Callable[[Any], Any], given: NamedArguments) -> NamedArguments:
    return {name: list(map(function, x)) if isinstance(x, list | tuple) else function(x) for name, x in given.items()}


def _leaves(given: NamedArguments) -> list[Any]:
    return [leaf for x in given.values() for leaf in (x if isinstance(x, list | tuple) else [x])]


@functools.cache
def _signature(op: Any) -> tuple[list[str], dict[str, Any]]:
    """Returns the names of an op's positional arguments, and every argument's default."""
    declared = _compat.schema(op).arguments
    return [x.name for x in declared if not x.kwarg_only], {x.name: x.default_value for x in declared}


class _OpCall:
    """One call of an op, with its arguments by name, so that it can be repeated with other values in the same form."""

    def __init__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        names, self._defaults = _signature(op)
        self.op, self._positional = op, names[: len(args)]
        self.given: NamedArguments = dict(zip(names, args, strict=False)) | kwargs

    def with_defaults(self, given: NamedArguments) -> NamedArguments:
        return self._defaults | given

    def run(self, given: NamedArguments) -> Any:
        return _run(self.op, self._positional, _mapped(tensor_of, given))

    def replay(self, given: NamedArguments) -> Callable[..., Any]:
        """Returns a function that repeats the call on new leaves for `given`, and holds none of the old ones."""
        return functools.partial(_run_on_leaves, self.op, self._positional, _mapped(lambda leaf: None, given))


def _run(op: Any, positional: list[str], given: NamedArguments) -> Any:
    return op(*(given[name] for name in positional), **{name: x for name, x in given.items() if name not in positional})


def _run_on_leaves(op: Any, positional: list[str], pattern: NamedArguments, *leaves: Any) -> Sequence[Any]:
    remaining = iter(leaves)
    result = _run(op, positional, _mapped(lambda _: next(remaining), pattern))
    return result if isinstance(result, list | tuple) else (result,)


def _run_write(write: Callable[..., Any], where: Geometry, flat: Tensor, *others: Any) -> tuple[Tensor]:
    """Repeats a write to the view `where` on a copy of the whole memory `flat`, and returns that copy."""
    write(where.on(flat := flat.clone()), *others)
    return (flat,)


def _hold(operands: Sequence[Any], result_bytes: int) -> tuple[list[Any], list[int]]:
    """Returns what a recipe should hold for these operands, and the indices of those that it borrows without a copy."""
    held, borrowed = list(operands), []
    for at, x in enumerate(operands):
        if isinstance(x, DraftHolder):
            held[at] = x.memory.operand(x.draft) if type(x.as_operand()) is Draft else copy_of(x.draft)
        elif isinstance(x, Tensor) and is_small(x, max(result_bytes, LEAST_COPY_LIMIT)):
            held[at] = copy_of(x)
        elif isinstance(x, Tensor):
            borrowed.append(at)
    return held, borrowed


def _origins(drafts: Sequence[Draft]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for draft in drafts for origin in draft.memory.origins))


def _view(call: _OpCall, wrap: MakePartial) -> Any:
    """Runs a view op. A view that lacks nothing is plain, except after `detach`, where autograd insists on the type."""
    source = call.given["self"]
    memory, result = source.memory, call.run(call.given | {"self": source.draft})

    def wrapped(view: Tensor) -> Tensor:
        # A single missing element is finished now, since `torch.tensor` reads a list of those straight from memory.
        is_one_missing = view.numel() == 1 and not memory.is_whole and memory.missing.seen_by(view).any()
        if is_one_missing or view.dtype != source.dtype or view.is_conj() or view.is_neg():
            read([memory])
        if call.op is aten.detach.default or (not memory.is_whole and memory.missing.seen_by(view).any()):
            return wrap(view, memory)
        memory.lend()
        return view

    return list(map(wrapped, result)) if isinstance(result, list) else wrapped(result)


def _on_real_rows(call: _OpCall, given: NamedArguments) -> Tensor | None:
    """Runs a caller's linear layer on the real rows alone, as a compiled one is. Returns None if the op isn't one."""
    names = {aten.mm.default: ("self", "mat2"), aten.addmm.default: ("mat1", "mat2")}.get(call.op)
    if not names or [name for name, x in given.items() if type(x) is Draft] != [names[0]]:
        return None
    rows, weight = given[names[0]], given[names[1]]
    has_row_bias = call.op is aten.addmm.default and given["self"].ndim > 1
    if rows.memory.is_watched or rows.missing.shape != (len(rows.tensor), 1) or has_row_bias:
        return None
    real = to_device((~rows.missing[:, 0]).nonzero()[:, 0], weight.device)
    computed = call.run(given | {names[0]: rows.tensor.index_select(0, real)})
    return computed.new_zeros(len(rows.tensor), weight.shape[1]).index_copy_(0, real, computed)


def _as_moved(effect: Effect, call: _OpCall, drafts: Sequence[Draft], result: Any) -> Memory | None:
    """Returns the memory of a cache that has grown or been reordered, or None if the op did something else.

    That memory keeps the cache's first recipe. With an ordinary recipe, each step would hold the one before.
    """
    if not effect.moves or len(drafts) != 1 or result.ndim < 3 or result.stride(-1) != 1 or not is_dense(result):
        return None
    (draft,), grows = drafts, call.op is aten.cat.default and len(call.given["tensors"]) > 1
    is_plain_move = draft.tensor.dtype == result.dtype and (grows or draft.memory.has_moved)
    if not is_plain_move or (sources := draft.memory.sources_of(draft.tensor)) is None:
        return None
    moved = effect.moves(lambda x: sources if x is draft else _NOT_FLAGGED[(None,) * x.ndim])
    return draft.memory.moved_to(result, Moves.of(result, moved))


def _computed(call: _OpCall, given: NamedArguments, drafts: Sequence[Draft], effect: Effect) -> Any:
    """Runs the op on the drafts, and puts zeros in them or in the result where its effect asks for that."""
    for draft in drafts if effect.needs_zeros else ():
        draft.memory.clean()
    result = call.run(given)
    if effect.is_zero is not None and not drafts[0].memory.is_watched:
        result.masked_fill_(to_device(effect.is_zero, result.device), 0)
    return result


def _derived(call: _OpCall, given: NamedArguments, drafts: Sequence[Draft], effect: Effect, wrap: MakePartial) -> Any:
    """Runs an op that writes nothing on the drafts, and wraps each result that lacks elements as a partial tensor."""
    packed = _on_real_rows(call, given)
    result = _computed(call, given, drafts, effect) if packed is None else packed
    results = list(result) if isinstance(result, tuple) else [result]
    flags = effect.missing if isinstance(effect.missing, tuple) else [effect.missing] * len(results)
    if not (lacking := [at for at, missing in enumerate(flags) if missing.any() and results[at].numel()]):
        return result
    if not drafts[0].memory.is_watched and (memory := _as_moved(effect, call, drafts, result)):
        return wrap(result, memory)
    recipe = None
    if not drafts[0].memory.is_watched:
        tolerance = tolerance_for({x.dtype for x in (*results, *(draft.tensor for draft in drafts))})
        recipe = Recipe(call.replay(given), *_hold(_leaves(call.given), results[0].nbytes), tolerance)
    for at in lacking:
        draft = results[at] if is_dense(results[at]) else results[at].clone()
        value = RecipeResult(recipe, at, Geometry.of(draft)) if recipe else None
        table = functools.partial(Table.of, draft, flags[at])
        memory = Memory(draft, table, value, _origins(drafts), is_clean=packed is not None)
        results[at] = wrap(draft, memory)
        if recipe and recipe.depth > LONGEST_CHAIN:
            finish_unread([memory], "at the end of a long chain of ops")
    return tuple(results) if isinstance(result, tuple) else results[0]


def _write(call: _OpCall, given: NamedArguments, drafts: Sequence[Draft], effect: Effect) -> None:
    """Runs an op that writes to a partial tensor, whose recipe becomes the old one followed by this write."""
    target, others = call.given["self"], _leaves(call.given)[1:]
    memory = target.memory
    assert isinstance(effect.missing, Tensor)
    if memory.is_watched:
        held, borrowed = list[Any](), list[int]()
    else:
        held, borrowed = _hold(others, target.draft.nbytes)
        held.insert(0, memory.operand(whole_memory(target.draft)))
    _computed(call, given, drafts, effect)
    write = functools.partial(_run_write, call.replay(given), Geometry.of(target.draft))
    recipe = functools.partial(Recipe, write, held, [at + 1 for at in borrowed], tolerance_for({target.draft.dtype}))
    memory.after_write(target.draft, effect.missing, recipe, tuple(dict.fromkeys([*_origins(drafts), *memory.origins])))
    if memory.value and memory.value.recipe.depth > LONGEST_CHAIN:
        finish_unread([memory], "at the end of a long chain of ops")


def _effect_of(call: _OpCall, given: NamedArguments, drafts: Sequence[Draft]) -> Effect | None:
    """Returns the op's effect on missing elements, or None if its operands must be finished first."""
    rule = rules.rule_of(call.op)
    has_one_kind = len({draft.memory.is_watched for draft in drafts}) == 1
    tensors = [x for x in _leaves(given) if isinstance(x, Tensor)]
    is_odd = any(x.layout != torch.strided or x.is_nested or (not x.numel() and x.ndim > 1) for x in tensors)
    return rule(call.op, call.with_defaults(given)) if rule and has_one_kind and not is_odd else None


def _can_hold(target: Any, drafts: Sequence[Draft], missing: Any) -> bool:
    """Tells whether the target of a write can go on lacking the elements that the write leaves `missing`.

    Rows that a plain view may be showing must not go missing.
    """
    if not isinstance(target, DraftHolder) or (memory := target.memory).is_whole:
        return False
    takes_from_a_view = memory.is_lent and (missing & ~memory.missing.seen_by(target.draft)).any()
    return memory.is_watched == drafts[0].memory.is_watched and not takes_from_a_view


def run_op(op: Any, args: Sequence[Any], kwargs: dict[str, Any], wrap: MakePartial) -> Any:
    """Runs an ATen op of which some operands are partial tensors. `wrap` makes a partial tensor of a result."""
    if (result := _compat.decomposed(op, args, kwargs)) is not NotImplemented:
        return result
    call, schema = _OpCall(op, args, kwargs), _compat.schema(op)
    if (op.is_view or op is _compat.UNSAFE_VIEW) and isinstance(call.given.get("self"), DraftHolder):
        return _view(call, wrap)
    wrappers = [x for x in _leaves(call.given) if isinstance(x, DraftHolder)]
    given = _mapped(lambda x: x.as_operand() if isinstance(x, DraftHolder) else x, call.given)
    if op.overloadpacket in rules.SHAPE_ONLY:
        given["self"] = tensor_of(given["self"])
    drafts = [x for x in _leaves(given) if type(x) is Draft]
    effect = _effect_of(call, given, drafts) if drafts else Effect(rules.NOTHING)
    if drafts and effect and not schema.is_mutable:
        return _derived(call, given, drafts, effect, wrap)
    if drafts and effect and _can_hold(call.given["self"], drafts, effect.missing):
        _write(call, given, drafts, effect)
        return call.given["self"]
    if effect is None or effect.missing.any():  # type: ignore[union-attr]
        read([draft.memory for draft in drafts])
        effect = Effect(rules.NOTHING)
    if not schema.is_mutable and not op.is_view:
        return call.run(given)
    for wrapper in wrappers:  # Real rows are about to be written, or to be seen through a plain view.
        wrapper.memory.lend()
    result, by_draft = _computed(call, given, drafts, effect), {id(x.draft): x for x in wrappers}
    return _compat.tree_map_only(Tensor, lambda x: by_draft.get(id(x), x), result)
