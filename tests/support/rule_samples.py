"""Checks each rule on torch's own samples of its op: on some of the rows, the op must give those rows of its result.

`python -m tests.support.rule_samples [SAMPLES]` takes that many samples of each op, and prints what it checked as JSON.
Importing torch's samples changes global settings, so this runs in a process of its own.
"""

import collections
import itertools
import json
import sys
import warnings

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ragged_compile.ops.dropout import drop
from ragged_compile.ops.eager_calls import eagerly, register
from ragged_compile.ops.experts import expert_matmul
from ragged_compile.ops.layout import Place
from ragged_compile.passes import rules
from ragged_compile.passes.graph.nodes import is_random, packet, shape

aten = torch.ops.aten
SIZED = (aten.reshape, aten.expand)  # their arguments name every size, so their rows are shuffled and not dropped
SPELLINGS = {"__getitem__", "nn.functional.cross_entropy", "nn.functional.nll_loss", "linalg.vector_norm"}
SPELLINGS |= {"nn.functional.logsigmoid", "nn.functional.pad"}


def own_samples():
    """For the ops and shapes that torch's samples lack."""
    x, ids = torch.randn(3, 4, 6), torch.randint(4, (3, 4))
    yield expert_matmul, (x[0], torch.randn(4, 6, 2), ids[0]), {}
    yield eagerly, (x, register(layer := lambda rows, dtype: rows.cumsum(-1)), 6, x.dtype), {}
    del layer
    yield torch.conv1d, (x, torch.randn(5, 4, 1)), {}
    yield torch.conv2d, (x[..., None].repeat(1, 1, 1, 2), torch.randn(5, 4, 1, 1)), {}
    yield torch._int_mm, tuple(torch.randint(-9, 9, sizes, dtype=torch.int8) for sizes in ((5, 6), (6, 4))), {}
    yield drop, (x, ids[..., None].int(), torch.randint(99, (6,), dtype=torch.int32), 0.3), {}
    yield aten._safe_softmax, (x, 1), {}
    yield torch.Tensor.to, (x, torch.float64), {}
    yield torch.detach, (x,), {}
    yield torch.roll, (x, 1, 2), {}
    yield aten.contiguous.default, (x.mT,), {}
    yield aten.index.Tensor, (x, [None, ids]), {}
    yield torch.nn.functional.linear, (x, torch.randn(5, 6), torch.randn(4, 5)), {}
    for op in (aten.__and__, aten.__or__, aten.__xor__):
        yield op, (x > 0, x[0] < 1), {}


def torch_samples(most):
    from torch.testing._internal.common_methods_invocations import op_db

    in_table = {op.__name__.partition(".")[0] for op in rules.RULES}
    for info in op_db:
        name = info.name.rpartition(".")[2]
        candidates = getattr(aten, name, None)
        is_tagged = any(
            torch.Tag.pointwise in getattr(candidates, each).tags for each in getattr(candidates, "overloads", tuple)()
        )
        is_listed = (name in in_table and not info.name.startswith(("masked.", "sparse."))) or info.name in SPELLINGS
        dtypes = [
            dtype for dtype in (torch.float32, torch.int64, torch.complex64) if dtype in info.supported_dtypes("cpu")
        ]
        if dtypes and (is_listed or is_tagged):
            samples = list(info.sample_inputs("cpu", dtypes[0]))
            step = -(-len(samples) // (most if is_listed else max(2, most // 8)))
            for sample in samples[:: max(1, step)]:
                yield info.op, (sample.input, *sample.args), sample.kwargs


def traced(function, args, kwargs):
    """Its pre-dispatch graph, and each node's value."""
    leaves, tree = tree_flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def call(*given):
        given = iter(given)
        args, kwargs = tree_unflatten(
            [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves], tree
        )
        return function(*args, **kwargs)

    interpreter = fx.Interpreter(make_fx(call, pre_dispatch=True)(*tensors), garbage_collect_values=False)
    interpreter.run(*tensors)
    for node, result in interpreter.env.items():
        node.meta["val"] = result
    return interpreter.env


def rows_of(value, place, size, picks):
    def pick(tensor):
        dim = place.dim
        return tensor.unflatten(dim, (-1, size, place.inner)).index_select(dim + 1, picks).flatten(dim, dim + 2)

    return tree_map_only(torch.Tensor, pick, value)


def check_axis(node, links, dim, values):
    """False if the rule doesn't call this axis per-token."""
    size = shape(node)[dim]
    places = {source: link.to_operand(Place(dim), size) for source, link in links.items()}
    if size < 2 or rules.MIXED in places.values() or set(places.values()) == {rules.BROADCAST}:
        return False
    picks = torch.tensor(
        [size - 1, *[0] * (size - 1)] if packet(node) in SIZED else [size - 1, 0, size - 1, *range(size)][: size + 1]
    )

    def packed(source):
        place = places.get(source, rules.BROADCAST)
        return values[source] if place is rules.BROADCAST else rows_of(values[source], place, size, picks)

    args, kwargs = fx.map_arg((node.args, node.kwargs), packed)
    expected = rows_of(values[node], Place(dim), size, picks)
    is_noise = is_random(node)
    for got, want in zip(tree_leaves(node.target(*args, **kwargs)), tree_leaves(expected), strict=True):
        torch.testing.assert_close(
            got, got if is_noise and got.shape == want.shape else want, equal_nan=True, atol=1e-4, rtol=1e-4
        )
    return True


def check_rules(samples):
    """The axes checked for each op, and the failures."""
    checked, failures = collections.Counter(), []
    for function, args, kwargs in samples:
        try:
            values = traced(function, args, kwargs)
        except Exception:  # such as a sparse sample, or one that reads a value while it is traced
            continue
        for node in values:
            try:
                links = rules.links_of(node) or {}
                count = sum(check_axis(node, links, dim, values) for dim in range(len(shape(node)) if links else 0))
            except Exception as error:
                given = fx.map_arg((node.args, node.kwargs), lambda source: [*shape(source)])
                failures.append(f"{node.target}{given}: {type(error).__name__}: {str(error).strip()[:120]}")
            else:
                checked.update(dict.fromkeys({str(node.target), str(packet(node))}, count))
    return +checked, failures


if __name__ == "__main__":
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    checked, failures = check_rules(itertools.chain(own_samples(), torch_samples(int([*sys.argv, 10**6][1]))))
    unchecked = sorted(str(op) for op in rules.RULES if str(op) not in checked)
    print(
        json.dumps(
            {"ops": len(checked), "axes": checked.total() // 2, "unchecked": unchecked, "failures": failures}, indent=1
        )
    )
    raise SystemExit(bool(failures or unchecked))
