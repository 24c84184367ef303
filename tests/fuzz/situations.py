"""What happens to a model, and to its process, between calls. Eager's model and ours get the same."""

import contextlib
import copy
import enum
import functools
import math
import os
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.fuzz import helpers

# Each hook is given the module that it is on, its first operand, its result, and a list that the oracle compares.
HOOKS = {
    "appends": lambda module, x, result, kept: kept.append(result),
    "appends-its-operand": lambda module, x, result, kept: kept.append(x.detach()),
    "sets-an-attribute": lambda module, x, result, kept: setattr(module, "captured", result.detach()),
    "keeps-a-slice": lambda module, x, result, kept: kept.append(result[..., 1:5]),
    "keeps-a-dict": lambda module, x, result, kept: kept.append({"result": result * 2}),
    "keeps-a-statistic": lambda module, x, result, kept: kept.append(result.float().mean(0)),
    "keeps-a-list": lambda module, x, result, kept: kept.append(torch.tensor(result.tolist())),
}
HOOKED = "token", "qkv", "a", "b", "norm"


def add_hook(model, name, part, kept):
    def hook(module, operands, result):
        HOOKS[name](module, operands[0], result, kept)

    getattr(model, part).register_forward_hook(hook)


def _doubling(forward):
    return lambda self, ids, mask: forward(self, (ids * 2) % 50, mask)


def _swap_class(model):
    model.__class__ = type("Swapped", (type(model),), {"forward": _doubling(type(model).forward)})


def _patch_class(model):
    type(model).forward = _doubling(type(model).forward)


def _with_another_layer(twin):
    twin._modules = twin._modules | {"qkv": nn.Linear(16, 48)}
    return twin


def _by_its_dict(model):
    twin = object.__new__(type(model))
    vars(twin).update(vars(model))
    return twin


# Each changes the model, or returns the one to go on with.
CHANGES = {
    "class-swapped": _swap_class,
    "class-patched": _patch_class,
    "shallow-copy": lambda model: _with_another_layer(copy.copy(model)),
    "copy-of-its-dict": lambda model: _with_another_layer(_by_its_dict(model)),
    "layer-replaced": lambda model: setattr(model, "qkv", nn.Linear(16, 48, bias=False)),
    "layer-wrapped": lambda model: setattr(model, "qkv", nn.Sequential(model.qkv, nn.Tanh())),
    "layer-patched": lambda model: setattr(model.token, "forward", lambda ids, own=model.token.forward: own(ids).sin()),
    "weight-replaced": lambda model: setattr(model.b, "weight", nn.Parameter(torch.randn(16, 16) / 4)),
    "weight-parametrised": lambda model: (
        nn.utils.parametrize.register_parametrization(model.a, "bias", nn.Tanh()) and None
    ),
    "buffer-replaced": lambda model: setattr(model, "pattern", torch.rand(16, 16) < 0.8),
    "setting-changed": lambda model: setattr(model.norm, "eps", 0.5),
    "output-scaled-by-a-hook": lambda model: model.token.register_forward_hook(lambda _, x, y: y / 2) and None,
}


@contextlib.contextmanager
def _in_a_group():
    dist.init_process_group("fake", rank=1, world_size=4, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _setting(change, old, new):
    change(new)
    try:
        yield
    finally:
        change(old)


# Each gives a context in which the process is another one, as far as `PROCESS_READS` can tell.
PROCESSES = {
    "same": contextlib.nullcontext,
    "in-a-group": _in_a_group,
    "with-a-variable": lambda: mock.patch.dict(os.environ, FUZZED_SCALE="3"),
    "with-more-threads": lambda: _setting(torch.set_num_threads, torch.get_num_threads(), torch.get_num_threads() + 1),
    "deterministic": lambda: _setting(torch.use_deterministic_algorithms, False, True),
    "with-a-layer-patched": lambda: mock.patch.object(nn.Linear, "forward", lambda self, x: F.linear(x, self.weight)),
    "with-a-function-wrapped": lambda: mock.patch.object(F, "embedding", lambda *x, own=F.embedding: own(*x) / 2),
    "with-a-method-patched": lambda: mock.patch.object(torch.Tensor, "tanh", lambda x: x.sin(), create=True),
}
PROCESS_READS = {
    "none": "",
    "world-size": "x = x / (torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1)",
    "rank": "x = x + (torch.distributed.get_rank() if torch.distributed.is_initialized() else 0)",
    "variable": "x = x / int(os.environ.get('FUZZED_SCALE', '1'))",
    "variable-by-getenv": "x = x * (2 if os.getenv('FUZZED_SCALE') else 1)",
    "threads": "x = x / torch.get_num_threads()",
    "a-method": "x = x.tanh()",
    "determinism": "x = x * (0.5 if torch.are_deterministic_algorithms_enabled() else 1)",
}


@contextlib.contextmanager
def _with_another_scale():
    with mock.patch.object(helpers, "SCALE", 0.5):
        helpers.remembered.cache_clear()
        yield
    helpers.remembered.cache_clear()


def _edit(owner, name, new):
    return lambda: mock.patch.object(owner, name, new)


def _swap(owner, name, new):
    return lambda: _setting(lambda value: setattr(owner, name, value), getattr(owner, name), new)


_HALVES = (lambda x: x * 0.5).__code__
# Each is a line of the model, and an edit that its user makes before the next run, which finds the cache.
_ANOTHER_MODE = enum.Enum("Mode", {"USUAL": 0.5}, module=helpers.__name__)
_UNDERIVED = type("Derived", (), {"__module__": helpers.__name__})
EDITS = {
    "global": ("x = x * helpers.SCALE", _with_another_scale),
    "memoised": ("x = x * helpers.remembered()", _with_another_scale),
    "allowed-in-graph": ("x = helpers.opaque(x)", _with_another_scale),
    "disguised-as-torch": ("x = helpers.disguised(x)", _with_another_scale),
    "assumed-constant": ("x = x * helpers.assumed()", _with_another_scale),
    "table": ("x = x * helpers.TABLE['scale'][0]", _edit(helpers, "TABLE", {"scale": [0.5]})),
    "array": ("x = x * torch.from_numpy(helpers.ARRAY)", _edit(helpers, "ARRAY", helpers.ARRAY / 3)),
    "tensor": ("x = x * helpers.TENSOR", _edit(helpers, "TENSOR", helpers.TENSOR / 3)),
    "helper": ("x = helpers.plain(x)", _swap(helpers.plain, "__code__", _HALVES)),
    "helper-of-a-helper": ("x = helpers.nested(x)", _swap(helpers.plain, "__code__", _HALVES)),
    "default": ("x = helpers.with_default(x)", _swap(helpers.with_default, "__defaults__", (0.5,))),
    "keyword-default": ("x = helpers.with_default(x)", _swap(helpers.with_default, "__kwdefaults__", {"shift": 1.0})),
    "closure": ("x = helpers.closure(x)", _edit(helpers, "closure", helpers.closing_over(0.5))),
    "partial": (
        "x = helpers.partial(x)",
        _edit(helpers, "partial", functools.partial(helpers.with_default, scale=0.5)),
    ),
    "field": ("x = x * helpers.Settings().scale", _swap(helpers.Settings.__init__, "__defaults__", (0.5,))),
    "property": ("x = x * helpers.Settings().twice", _edit(helpers.Settings, "twice", property(lambda self: 0.5))),
    "enum": ("x = x * helpers.Mode.USUAL.value", _edit(helpers, "Mode", _ANOTHER_MODE)),
    "enum-by-name": ("x = x * helpers.Mode['USUAL'].value", _edit(helpers, "Mode", _ANOTHER_MODE)),
    "base-class": (
        "x = x * (1.5 if isinstance(helpers.Derived(), helpers.Base) else 0.5)",
        _edit(helpers, "Derived", _UNDERIVED),
    ),
    "pooling": ("x = x + helpers.pool(x, 2).mean(2, True)", _edit(helpers, "pool", F.adaptive_max_pool1d)),
    "class-attribute": ("x = x * helpers.Holder().scale", _edit(helpers.Holder, "scale", 0.5)),
    "private-attribute": ("x = helpers.Holder.apply(x)", _edit(helpers.Holder, "_hidden", 0.5)),
    "function-of-torch": ("x = torch.tanh(x)", _edit(torch, "tanh", torch.sin)),
    "function-of-math": ("x = x * math.sqrt(2.0)", _edit(math, "sqrt", math.log)),
}
REPLACE_TORCH = "with-a-function-wrapped", "with-a-method-patched", "function-of-torch"
