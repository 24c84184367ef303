"""`per_token`, which tells the passes that a user's own op can run on packed tokens."""

from collections.abc import Sequence
from typing import Any, TypeVar

from ragged_compile import _compat
from ragged_compile.passes import rules

Declared = TypeVar("Declared")


def per_token(op: Declared, *, arguments: Sequence[str] | None = None, feature_dims: int = 1) -> Declared:
    """Declares that a `torch.library` op computes each token's result from that token alone, so it can run packed.

    `arguments` names the tensors that hold tokens; the default is the first tensor. Their last `feature_dims`
    axes are features, and the result starts with the axes before those. Other tensors are weights.
    Call it before the model's first compiled call. It returns `op`, so it also works as a decorator.
    """
    overloads = _compat.overloads_of(op)
    if not overloads:
        raise TypeError(f"per_token takes a torch.library op, such as torch.ops.mine.gate, not {op!r}")
    if type(feature_dims) is not int or feature_dims < 0:
        raise ValueError(f"feature_dims={feature_dims!r} is not a non-negative integer")
    declared: dict[Any, list[str]] = {}
    for overload in overloads:
        schema = _compat.schema(overload)
        if schema.is_mutable:
            raise ValueError(f"{schema.name} writes to an argument, so it can't run packed")
        tensors = [argument.name for argument in schema.arguments if "Tensor" in str(argument.type)]
        names = tensors[:1] if arguments is None else [arguments] if isinstance(arguments, str) else list(arguments)
        if not names or not set(names) <= set(tensors):
            raise ValueError(f"arguments={arguments!r} must name tensors of {schema.name}: {', '.join(tensors)}")
        declared[overload] = names
    for overload, names in declared.items():
        rules.RULES[overload] = rules.declared(names, feature_dims)
        rules.DECLARED[str(overload)] = names, feature_dims
    return op
