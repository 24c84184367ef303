"""Checks what each op does with missing elements, on torch's own samples of it.

An operand is made partial twice, with two different stand-ins for what it lacks. Each time, the elements of the result
that are called whole must be the true ones before anything is finished, and all must be afterwards.

`python -m tests.support.partial_samples [SAMPLES]` takes that many samples of each op, and prints what it checked as
JSON. Importing torch's samples changes global settings, so this runs in a process of its own.
"""

import collections
import functools
import itertools
import json
import math
import sys
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ragged_compile.core import running
from ragged_compile.partial import dispatch, rules
from ragged_compile.partial.memory import Draft
from ragged_compile.partial.probe import prepare_partials
from ragged_compile.partial.tensor import Partial, whole
from tests.support.partials import partial_of

aten = torch.ops.aten
STAND_INS = math.nan, 77.0
ONLY_ON_A_GPU = {"_fused_rms_norm"}  # On a CPU it runs as simpler ops.
UNREPEATABLE = "empty", "jiterator", "resize", "as_strided"  # These show memory that lies outside their operands.


def own_samples():
    """For the ops and masks that torch's samples lack."""
    x, w, keep = torch.randn(3, 4, 6), torch.randn(6, 6), torch.tensor([True, True, True, False])
    real, labels = keep[:, None], torch.tensor([1, 2, 0, -100]).expand(3, 4)
    activations = F.relu, F.tanh, F.sigmoid, F.gelu, F.silu, F.elu, F.leaky_relu, F.softplus, F.hardtanh
    others = (
        lambda t: t.softmax(-1),
        lambda t: t.log_softmax(-1),
        lambda t: F.layer_norm(t, [6]),
        lambda t: t / t.exp(),
    )
    for function in *activations, *others, lambda t: F.mse_loss(t, x * 2, reduction="none"):
        yield functools.partial(_gradient, function, real), (x,), {}
    yield functools.partial(_gradient, lambda t: t.max(-1, keepdim=True).values.expand(3, 4, 6), real), (x,), {}
    yield functools.partial(_gradient, lambda t: t.gather(2, t.argsort(-1)), real), (x,), {}
    yield functools.partial(_gradient, lambda t: t * t.masked_fill(~real, -math.inf).softmax(1), real), (x,), {}
    yield lambda t: aten.scatter_add(x * real, 2, t.argsort(-1), x * real), (x,), {}
    yield lambda t: F.binary_cross_entropy_with_logits(t, x.sigmoid(), real.float()), (x,), {}
    yield lambda t: F.cross_entropy(t.mT, labels), (x,), {}
    yield lambda t: F.cross_entropy(t.flatten(0, 1), labels.flatten(), reduction="none"), (x,), {}
    yield lambda t: torch.nn.utils.rnn.pack_padded_sequence(t, [3, 2, 1], batch_first=True).data, (x,), {}
    yield lambda t: F.scaled_dot_product_attention(w.expand(3, 6, 6), t, t, keep[None]), (x,), {}
    yield lambda t: keep.float().expand(3, 1, 4) @ t, (x,), {}
    yield lambda t: t + ~real * -1e30, (x,), {}
    yield lambda t: ((t > 0) & real, (t > 0) | ~real, (t > 0).logical_and(real), (t > 0).logical_or(~real)), (x,), {}
    yield lambda t: (t.masked_select(real), t[:, keep], t.index_put((keep[:3],), w[0])), (x,), {}
    yield lambda t: (t.clone().zero_(), t.clone().fill_(2), t.clone().copy_(t * 2), t.double()), (x,), {}
    yield lambda t: F.smooth_l1_loss(t, x * 2, reduction="none"), (x,), {}
    yield lambda t: F.binary_cross_entropy_with_logits(t, x.sigmoid(), reduction="none"), (x,), {}


def _gradient(function, real, x):
    with torch.enable_grad():
        scale = torch.ones(x.shape, requires_grad=True)
        return torch.autograd.grad(function(x + scale), scale, real.expand(x.shape).float())


def torch_samples(most):
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        dtypes = [dtype for dtype in (torch.float32, torch.int64) if dtype in info.supported_dtypes("cpu")]
        if not dtypes or any(word in info.name for word in UNREPEATABLE) or "sparse" in info.name:
            continue
        samples = list(itertools.islice(info.sample_inputs("cpu", dtypes[0]), 200))
        for sample in samples[:: max(1, len(samples) // most)]:
            for function in filter(None, (info.op, info.inplace_variant)):
                yield function, (sample.input, *sample.args), sample.kwargs


def _is_candidate(x):
    return type(x) is torch.Tensor and x.layout == torch.strided and x.numel() > 1 and x.numel() < 10_000


def variants(leaves):
    """One operand lacks the last entry of one axis. The others are as they were, or zero there, as a mask is."""
    for at in [at for at, x in enumerate(leaves) if _is_candidate(x)][:3]:
        for dim in [dim for dim, size in enumerate(leaves[at].shape) if size > 1][-3:]:
            shape = leaves[at].shape
            missing = (torch.arange(shape[dim]) == shape[dim] - 1).view(-1, *[1] * (len(shape) - dim - 1))
            yield leaves, at, missing
            alike = [_is_candidate(x) and x.shape == shape and own != at for own, x in enumerate(leaves)]
            if any(alike):
                yield [x.masked_fill(missing, 0) if y else x for x, y in zip(leaves, alike, strict=True)], at, missing


def _call(function, leaves, tree):
    args, kwargs = tree_unflatten(leaves, tree)
    torch.manual_seed(0)
    results = tree_leaves((function(*args, **kwargs), args))
    return [x for x in results if isinstance(x, torch.Tensor) and x.layout == torch.strided]


def _copies(leaves):
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves]


def check_variant(function, leaves, tree, at, missing):
    try:
        expected = _call(function, _copies(leaves), tree)
    except Exception:  # Such as an operand that an op in place can't broadcast.
        return
    same = functools.partial(torch.testing.assert_close, equal_nan=True, atol=1e-3, rtol=1e-3)
    for stand_in in STAND_INS:
        given = _copies(leaves)
        given[at] = partial_of(given[at], missing, stand_in if given[at].is_floating_point() else int(stand_in == 77))
        actual = _call(function, given, tree)
        for got, want in zip(actual, expected, strict=True):
            if type(got) is Partial and type(draft := got.as_operand()) is Draft:
                same(draft.tensor.where(~draft.missing, want), want)
        for got, want in zip(actual, expected, strict=True):
            same(whole(got), want)


def check_rules(samples):
    """How often a rule answered for each op, and the failures."""
    answered, failures, effect_of = collections.Counter(), {}, dispatch._effect_of

    def counted(call, *given):
        effect = effect_of(call, *given)
        answered[rules._pure_name(call.op)] += effect is not None
        return effect

    with mock.patch.object(dispatch, "_effect_of", counted), running.unrecorded(), torch.no_grad():
        for function, args, kwargs in samples:
            leaves, tree = tree_flatten((args, kwargs))
            for own, at, missing in variants(leaves):
                try:
                    check_variant(function, own, tree, at, missing)
                except Exception as error:
                    given = [list(x.shape) if isinstance(x, torch.Tensor) else x for x in own]
                    detail = f"{given} {list(kwargs)}, operand {at}: {type(error).__name__}: {str(error).strip()[:150]}"
                    failures.setdefault(getattr(function, "__name__", str(function)), detail)
    return +answered, failures


if __name__ == "__main__":
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    prepare_partials()
    answered, failures = check_rules(itertools.chain(own_samples(), torch_samples(int([*sys.argv, 200][1]))))
    unchecked = sorted(name for name in rules._BY_NAME if name not in answered and name not in ONLY_ON_A_GPU)
    print(
        json.dumps(
            {"ops": len(answered), "calls": answered.total(), "unchecked": unchecked, "failures": failures}, indent=1
        )
    )
    raise SystemExit(bool(failures or unchecked))
