"""Support for FSDP2 and tensor parallelism, whose hooks would break the graph at each layer.

While Dynamo traces, each hook becomes an op, which later runs the real hook on the packed rows. So a rank makes the
same collectives in the same order, whether it packs, runs padded or isn't compiled at all.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ragged_compile import _compat
from ragged_compile.core import availability
from ragged_compile.core.stand_in import StandIn
from ragged_compile.ops import eager_calls

_PARALLEL_HOMES = "torch.distributed", "transformers.distributed", "transformers.integrations"
# The layers that failed `keeps_rows_apart`. That trial communicates with other ranks, so no rank may repeat it.
_rejected: weakref.WeakSet[nn.Module] = weakref.WeakSet()

# Passing this to the op makes its traced result require a gradient, as the layer's hidden weights would.
with torch.inference_mode(False):
    _LEARNED_ZERO = torch.zeros((), device="cpu", requires_grad=True)


class _ShardingHook:
    """Stands in for one of FSDP's hooks, and becomes an op while Dynamo traces.

    The op carries one tensor, so the real hook runs instead where several tensors need gradients.
    """

    def __init__(self, module: nn.Module, hook: Callable[..., Any], dtype: torch.dtype | None) -> None:
        self.module, self.hook, self.dtype = module, hook, dtype
        self._function = self.on_rows  # The registry holds its functions weakly.
        self.name = eager_calls.register(self._function)

    def on_rows(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Runs the real hook on `x`. The op calls this when the graph runs."""
        raise NotImplementedError

    def _traced(self, given: Any) -> Any:
        """Returns `given` cast as FSDP would, with one tensor passed through the op, or None if the op can't serve."""
        leaves, structure = _compat.tree_flatten(given)
        tensors = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.ndim]
        learned = [at for at in tensors if leaves[at].requires_grad and torch.is_grad_enabled()]
        if len(learned) > 1 or not tensors:
            return None
        for at in tensors:
            if self.dtype is not None and leaves[at].is_floating_point():
                leaves[at] = leaves[at].to(self.dtype)
        carrier = leaves[(learned or tensors)[0]]
        rows = carrier if carrier.is_floating_point() else carrier.unsqueeze(-1)  # Token ids have no feature axis.
        carried = eager_calls.eagerly(rows, self.name, rows.shape[-1], rows.dtype).view_as(carrier)
        return _compat.tree_unflatten([carried if leaf is carrier else leaf for leaf in leaves], structure)


class _BeforeLayer(_ShardingHook):
    """Stands in for FSDP's forward pre-hook."""

    def on_rows(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        changed = self.hook(self.module, (x,), {})
        return x if changed is None else changed[0][0]

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        traced = self._traced((args, kwargs)) if torch.compiler.is_dynamo_compiling() else None
        return self.hook(module, args, kwargs) if traced is None else traced


class _AfterLayer(_ShardingHook):
    """Stands in for FSDP's forward hook."""

    def on_rows(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x if (changed := self.hook(self.module, (), x)) is None else changed

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        traced = self._traced(output) if torch.compiler.is_dynamo_compiling() else None
        return self.hook(module, args, output) if traced is None else traced


def _trace_through_sharding(module: nn.Module, unit: _compat.ShardedUnit) -> None:
    """Replaces FSDP's hooks on this module with stand-ins that Dynamo can trace."""
    before, after = _compat.hooks_of(module)
    for table, kind, dtype in (before, _BeforeLayer, unit.input_dtype), (after, _AfterLayer, unit.output_dtype):
        for key in unit.hook_keys & table.keys():
            if not isinstance(table[key], _ShardingHook):
                table[key] = kind(module, table[key], dtype)


class _UntracedHook:
    """A tensor-parallel hook that does nothing while Dynamo traces, because `_ParallelLayer`'s op runs it."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook

    def __call__(self, *given: Any) -> Any:
        return None if torch.compiler.is_dynamo_compiling() else self.hook(*given)


class _ParallelLayer:
    """Stands in for the `forward` and the hooks of a linear layer or an embedding that is split over ranks."""

    def __init__(self, module: Any) -> None:
        self.module, self.forward, self.looks_up = module, module.forward, isinstance(module, nn.Embedding)
        self.before, self.after = (list(table.values()) for table in _compat.hooks_of(module))
        self.dtype, self.width, self.is_learned = module.weight.dtype, 0, False
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores the state and registers `on_rows` under a new name, since a copy can't share the original's."""
        vars(self).update(state, _function=self.on_rows)
        self.name = eager_calls.register(vars(self)["_function"])

    def on_rows(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Runs the layer's real hooks and `forward` on `x`. The op calls this when the graph runs."""
        args: Any = (x.squeeze(-1) if self.looks_up else x,)
        with torch.autocast(x.device.type, dtype) if dtype != self.dtype else contextlib.nullcontext():
            for hook in self.before:
                if (changed := hook(self.module, args)) is not None:
                    args = changed if isinstance(changed, tuple) else (changed,)
            result = self.forward(*args)
            for hook in self.after:
                result = result if (changed := hook(self.module, args, result)) is None else changed
        # Cloning waits for an asynchronous collective's result. Its own `wait` would lose the gradient.
        return result.clone() if hasattr(result, "trigger_wait") else result

    def keeps_rows_apart(self, inputs: int) -> bool:
        """Tries the layer on three rows of `inputs` features, and returns whether three rows of a plain tensor result.

        Sequence parallelism gives more or fewer rows, and some styles give a DTensor. The trial also sets `width`.
        """
        weight = self.module.weight
        width, dtype = (1, torch.int64) if self.looks_up else (inputs, weight.dtype)
        probe = torch.zeros(1, 3, width, dtype=dtype, device=weight.device)
        with (
            torch.no_grad(),
            torch.autocast(weight.device.type, enabled=False),
            contextlib.suppress(RuntimeError, TypeError),
        ):
            result = self.on_rows(probe, self.dtype)
            self.width = result.shape[-1]
            return type(result) is Tensor and result.shape[:-1] == (1, 3)
        return False

    def __call__(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_dynamo_compiling():
            return self.forward(x)
        casts = torch.is_autocast_enabled(x.device.type) and not self.looks_up and self.dtype != torch.float64
        dtype = torch.get_autocast_dtype(x.device.type) if casts else self.dtype
        learned = _LEARNED_ZERO if self.is_learned else None
        rows = x.unsqueeze(-1) if self.looks_up else x.to(dtype) if casts else x
        return eager_calls.eagerly(rows, self.name, self.width, dtype, learned)


def _parallel_layer(module: nn.Module) -> _ParallelLayer | None:
    """Returns a tensor-parallel layer's stand-in, installing it if need be, or None if the module can't have one."""
    if (stand_in := StandIn.find(module, "forward")) and isinstance(stand_in.replacement, _ParallelLayer):
        return stand_in.replacement
    if type(module) not in (nn.Linear, nn.Embedding) or not (shard := _compat.local_shape(module.weight)):
        return None
    tables, layer = _compat.hooks_of(module), _ParallelLayer(module)
    hooks = (hook for table in tables for hook in table.values())
    if _compat.is_fully_sharded(module) or not all(_compat.is_from(hook, *_PARALLEL_HOMES) for hook in hooks):
        return None
    if module in _rejected or not layer.keeps_rows_apart(shard[1]):
        _rejected.add(module)
        return None
    for table in tables:
        table.update({key: _UntracedHook(hook) for key, hook in table.items()})
    StandIn.install(module, "forward", layer)
    return layer


@functools.cache
def _can_trace_through_sharding() -> bool:
    with _compat.features.SHARDING.needs():
        _compat.probe_sharding()
    return availability.is_on(_compat.features.SHARDING)


class Distribution:
    """The sharded modules and tensor-parallel layers of the models that one compiled function calls.

    People shard before they compile or after, so each call checks for new ones.
    """

    def __init__(self, models: Callable[[], Iterable[nn.Module]]) -> None:
        self._models, self._stamp = models, -1
        self._units: Sequence[_compat.ShardedUnit] = ()
        self._layers: Sequence[_ParallelLayer] = ()

    def _scan(self) -> None:
        if "torch.distributed.tensor" not in sys.modules or not _can_trace_through_sharding():
            return
        modules = list(dict.fromkeys(module for model in self._models() for module in model.modules()))
        units = {module: unit for module in modules if (unit := _compat.sharded_unit(module))}
        for module, unit in units.items():
            _trace_through_sharding(module, unit)
        self._units, self._layers = list(units.values()), list(filter(None, map(_parallel_layer, modules)))

    def traceable(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context for one call, in which Dynamo can trace through the sharded modules."""
        if not (dist.is_available() and dist.is_initialized()):
            return _NOTHING
        if self._stamp != RemovableHandle.next_id:  # Both FSDP2 and tensor parallelism add hooks, which moves this.
            self._scan()
            self._stamp = RemovableHandle.next_id
        return self._with_whole_weights() if self._units or self._layers else _NOTHING

    @contextlib.contextmanager
    def _with_whole_weights(self) -> Iterator[None]:
        """Puts FSDP's unsharded parameters on the modules for one call, so that Dynamo sees their full shapes."""
        for layer in self._layers:
            layer.is_learned = any(weight.requires_grad for weight in layer.module.parameters())
        try:
            for unit in self._units:
                unit.show_whole_weights()
            yield
        finally:
            for unit in self._units:
                unit.show_own_weights()


_NOTHING = contextlib.nullcontext()
