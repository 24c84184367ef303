"""What `compile` keeps for one model or function, how it is installed and removed, and how it is found again."""

import copy
import functools
import operator
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ragged_compile.core.options import Options
from ragged_compile.core.stand_in import Attachment, StandIn, is_pickling_for_a_worker
from ragged_compile.core.stats import PROCESS, Ledger
from ragged_compile.frontend.entry import Entry, compiled_stand_in, entry_behind
from ragged_compile.frontend.function_copies import Function
from ragged_compile.frontend.saving.bundle import Bundle
from ragged_compile.frontend.saving.store import Store
from ragged_compile.frontend.watchers import Watcher, watch_layers
from ragged_compile.integrations.accelerate import load_weights_in_graph
from ragged_compile.integrations.libraries import calls_the_backbone_itself, candidates_in
from ragged_compile.integrations.transformers.encoder import pack_encoder_in_generate
from ragged_compile.integrations.transformers.models import add_overrides

_ATTRIBUTE = "_ragged_compiled"

_IMPORTED_IN = os.getpid()


class CompiledModel(Attachment):
    """The state of one compiled module, which holds it as an attribute. A wrapper's models share a store and ledger."""

    def __init__(self, store: Store, ledger: Ledger | None = None) -> None:
        self.options, self.store, self.ledger = store.options, store, ledger or Ledger(PROCESS)
        self._module: nn.Module | None = None
        self._added: list[StandIn | Watcher] = []

    def entry_for(self, original: Function) -> Entry:
        """Returns a new entry that shares this model's store and ledger."""
        return Entry(original, self.store, self.ledger)

    def take_over(self, module: nn.Module) -> None:
        """Puts an entry in place of the module's `forward`, and replaces what its library needs replaced."""
        vars(module)[_ATTRIBUTE] = self
        self._module, added = module, self._added
        if not calls_the_backbone_itself(module):
            added.append(StandIn.install(module, "forward", self.entry_for(module.forward)))
        added += StandIn.keep_from_replicas(module)
        added += add_overrides(module)
        added += pack_encoder_in_generate(module, self.entry_for)
        added += load_weights_in_graph(module)
        added += watch_layers(module, self.store, self.ledger)

    def for_a_worker(self) -> Callable[[nn.Module], None]:
        """Sends all the graphs that the model has so far along with it."""
        return functools.partial(_arrive, self.options, Bundle.of(self.store.export()[0]))

    def release(self, module: nn.Module) -> None:
        """Undoes `take_over`. A shallow copy has only its `forward` to give back, as its layers are the original's."""
        del vars(module)[_ATTRIBUTE]
        if module is self._module:
            for added in self._added:
                added.remove()
            self._module, self._added = None, []
        elif forward := compiled_stand_in(module):
            forward.remove(module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModel":
        clone = memo[id(self)] = CompiledModel(*copy.deepcopy((self.store, self.ledger), memo))
        clone._module, clone._added = copy.deepcopy((self._module, self._added), memo)
        return clone

    def __reduce__(self) -> Any:
        """A pickle holds the plain model, so that it loads where this package is absent."""
        return operator.getitem, ((None,), 0)


def _store_in_a_worker(options: Options, bundle: Bundle) -> Store:
    if os.getpid() != _IMPORTED_IN:  # This is a fork, in which OpenMP crashes if its parent has used several threads.
        torch.set_num_threads(1)
    bundle.install(store := Store(options))
    return store


def _arrive(options: Options, bundle: Bundle, module: nn.Module) -> None:
    CompiledModel(_store_in_a_worker(options, bundle)).take_over(module)


def _unpickled_entry(original: Function, options: Options, bundle: Bundle | None, is_enabled: bool) -> Entry:
    entry = _DecoratedEntry(original, _store_in_a_worker(options, bundle) if bundle else Store(options))
    entry.is_enabled = is_enabled
    return entry


class _DecoratedEntry(Entry):
    """The entry of a decorated function.

    A decorated method is shared by all modules of its class, but each has its own ledger and can be restored alone.
    """

    def __init__(self, original: Function, store: Store) -> None:
        super().__init__(original, store, Ledger(PROCESS))
        self.restored: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._ledgers: weakref.WeakKeyDictionary[nn.Module, Ledger] = weakref.WeakKeyDictionary()

    def ledger_of(self, owner: Any) -> Ledger:
        if not isinstance(owner, nn.Module):
            return self.ledger
        return self._ledgers.get(owner) or self._ledgers.setdefault(owner, Ledger(self.ledger))

    def ledger_for(self, args: tuple[Any, ...]) -> Ledger | None:
        owner = args[0] if args else None
        is_restored = not self.is_enabled or (isinstance(owner, nn.Module) and owner in self.restored)
        return None if is_restored else self.ledger_of(owner)

    def __reduce__(self) -> Any:
        """dill and cloudpickle send a script's function with all that it closes over. A worker gets the graphs too."""
        bundle = Bundle.of(self.store.export()[0]) if is_pickling_for_a_worker() else None
        return _unpickled_entry, (self._original, self.options, bundle, self.is_enabled)


def decorate(original: Function, store: Store) -> Callable[..., Any]:
    """Returns a real function, so that it can be a method and keeps the original's name and signature."""
    entry = _DecoratedEntry(original, store)

    @functools.wraps(original)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return (original if torch.compiler.is_dynamo_compiling() else entry)(*args, **kwargs)

    compiled._ragged = compiled, entry  # type: ignore[attr-defined]
    return compiled


def _taken_over(model: Any) -> list[tuple[nn.Module, CompiledModel]]:
    """Lists the modules in a model that are compiled. A library's model may have changed its targets since."""
    found = ((module, vars(module).get(_ATTRIBUTE)) for module in candidates_in(model))
    return [(module, compiled) for module, compiled in found if compiled]


def find(model: Any) -> CompiledModel | None:
    """Returns the state of a model, a function or a `forward` that `compile` was given, and None for any other."""
    if found := _taken_over(model):
        return found[0][1]
    function = model.forward if isinstance(model, nn.Module) else model
    if isinstance(entry := entry_behind(function), _DecoratedEntry):
        return CompiledModel(entry.store, entry.ledger_of(getattr(function, "__self__", None)))
    return CompiledModel(entry.store, entry.ledger) if entry else None


def release(model: Any) -> None:
    """Removes all that `compile` has installed in a model's modules."""
    for module, compiled in _taken_over(model):
        compiled.release(module)


def switch_off(model: Any) -> bool:
    """Makes a decorated function, or one module's decorated `forward`, run plainly. Returns whether it was one."""
    is_module = isinstance(model, nn.Module)
    if not isinstance(entry := entry_behind(model.forward if is_module else model), _DecoratedEntry):
        return False
    if is_module:
        entry.restored.add(model)
    else:
        entry.is_enabled = False
    return True
