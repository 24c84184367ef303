"""The one way in which a module's method is replaced: on that module alone, and so that it can be undone."""

import contextlib
import contextvars
import copy
import functools
import inspect
import operator
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ragged_compile import _compat
from ragged_compile.core.running import setting

Method = Callable[..., Any]
_REDUCE = "__reduce_ex__"  # Both `copy` and `pickle` look this up on the instance.
# These modules pickle for a worker: the standard library's, the fork of it that datasets uses, and joblib's.
_SENDERS = "multiprocessing.reduction", "multiprocess.reduction", "loky.backend.reduction"

_IS_PLAIN = contextvars.ContextVar("ragged_plain", default=False)
is_meant_plain = _IS_PLAIN.get


def meant_plain() -> contextlib.AbstractContextManager[None]:
    """Keeps the watchers of a model's layers quiet, for a tool that runs the plain model on purpose."""
    return setting(_IS_PLAIN, True)


class Attachment:
    """An attribute that we have added to a module. A pickle and an `nn.DataParallel` replica don't keep it."""

    def for_a_worker(self) -> Callable[[nn.Module], None] | None:
        """Returns a function that can be pickled, and that sets the module up again in a worker, if that is needed."""
        return None


class StandIn:
    """An object in a module's `__dict__` that hides one of its methods, and calls `replacement` in its place.

    A deep copy of the module gets a copy of the replacement. A pickle and an `nn.DataParallel` replica get the
    original. A replacement may have a method `on_replica`, which is called for each replica, and a method `for_twin`,
    which returns the replacement for a shallow copy.
    """

    def __init__(self, module: nn.Module, name: str, original: Method, replacement: Method, shadows: bool) -> None:
        functools.update_wrapper(self, original, updated=())
        self.module, self.name, self._original, self.replacement = module, name, original, replacement
        self.shadows = shadows  # The original was itself set on the instance.
        # Another library's wrapper may hold this object, so it can't always be taken out or swapped.
        self.enabled = True
        self._by_thread: dict[int, Method] = {}

    @property
    def original(self) -> Method:
        """What the module would call now if this weren't there. Its class may have been swapped or patched."""
        own = None if self.shadows else inspect.getattr_static(type(self.module), self.name, None)
        return own.__get__(self.module) if isinstance(own, types.FunctionType) else self._original

    @staticmethod
    def install(module: nn.Module, name: str, replacement: Method) -> "StandIn":
        stand_in = StandIn(module, name, getattr(module, name), replacement, _is_replaced(module, name))
        setattr(module, name, stand_in)
        StandIn.keep_from_replicas(module)
        return stand_in

    @staticmethod
    def keep_from_replicas(module: nn.Module) -> list["StandIn"]:
        """Overrides how the module is replicated and pickled, so that what we add stays out of those copies."""
        return StandIn.override(module, _compat.REPLICATE, _plain_replica) + StandIn.override(module, _REDUCE, _reduced)

    @staticmethod
    def override(module: nn.Module, name: str, function: Method) -> list["StandIn"]:
        """Installs `function` as a method, unless the user or another library has replaced that one."""
        return [] if _is_replaced(module, name) else [StandIn.install(module, name, types.MethodType(function, module))]

    @staticmethod
    def find(module: nn.Module, name: str) -> "StandIn | None":
        """Returns the enabled stand-in for a method, even under wrappers such as accelerate's for mixed precision."""
        method: Any = vars(module).get(name)
        found = inspect.unwrap(method, stop=lambda inner: isinstance(inner, StandIn) and inner.enabled)
        return found if isinstance(found, StandIn) and found.enabled else None

    def remove(self, module: nn.Module | None = None) -> None:
        """Takes this out of its module, or only disables it if another wrapper has covered it.

        `module` may be a shallow copy, which then stops sharing this with the module that it was made for.
        """
        module = self.module if module is None else module
        if vars(module).get(self.name) is self:
            delattr(module, self.name)
            if self.shadows:
                setattr(module, self.name, self.original)
                # The original may be a stand-in that was removed while this one covered it.
                if isinstance(self.original, StandIn) and not self.original.enabled:
                    self.original.remove(module)
        elif module is self.module:
            self.enabled = False
        left = {name: item for name, item in vars(module).items() if isinstance(item, StandIn | Attachment)}
        if left and left.keys() <= {_compat.REPLICATE, _REDUCE}:  # These two only serve the others.
            vars(module)[next(iter(left))].remove(module)

    @contextlib.contextmanager
    def substituted(self, method: Method) -> Iterator[None]:
        """Sends this thread's calls to `method` until the block ends. Other threads notice nothing."""
        self._by_thread[threading.get_ident()] = method
        try:
            yield
        finally:
            self._by_thread.pop(threading.get_ident(), None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.enabled:
            return self.original(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and (own := self._by_thread.get(threading.get_ident())):
            return own(*args, **kwargs)
        if not (torch.compiler.is_dynamo_compiling() or self.shadows):
            caller = _compat.module_being_called(sys._getframe(1))
            if caller is not None and caller is not self.module and vars(caller).get(self.name) is self:
                return getattr(give_own_stand_ins(caller), self.name)(*args, **kwargs)
        return self.replacement(*args, **kwargs)

    # torch.export and torch.jit.script take a `forward` for a function.
    __code__ = property(lambda self: self.original.__code__)
    __globals__ = property(lambda self: self.original.__globals__)
    __closure__ = property(lambda self: self.original.__closure__)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandIn":
        clone = memo[id(self)] = StandIn.__new__(StandIn)  # It enters the memo first, as the module leads back here.
        module, original, replacement = copy.deepcopy((self.module, self._original, self.replacement), memo)
        StandIn.__init__(clone, module, self.name, original, replacement, self.shadows)
        clone.enabled = self.enabled
        return clone

    def __reduce__(self) -> Any:
        """Pickles as the original method, so that the model loads where this package is absent."""
        return operator.getitem, ((self.original,), 0)


def _is_replaced(module: nn.Module, name: str) -> bool:
    """Tells whether a method is overridden on the instance.

    Unpickling leaves the class's own method there, which doesn't count.
    """
    own = vars(module).get(name)
    method = getattr(type(module), name, None)
    return own is not None and (method is None or own != types.MethodType(method, module))


def give_own_stand_ins(twin: nn.Module) -> nn.Module:
    """Gives a shallow copy stand-ins of its own. Those that it starts with would run the module that it came from."""
    inherited = {name: x for name, x in vars(twin).items() if isinstance(x, StandIn) and x.module is not twin}
    for name, shared in inherited.items():
        if shared.shadows or name != shared.name:  # It lies over a method that is itself bound to that module.
            continue
        del vars(twin)[name]
        if isinstance(replacement := shared.replacement, types.MethodType):
            StandIn.override(twin, name, replacement.__func__)
        elif shared.enabled and hasattr(replacement, "for_twin"):
            StandIn.install(twin, name, replacement.for_twin(twin))
    if isinstance(vars(twin).get(_compat.CALL), Attachment):
        delattr(twin, _compat.CALL)
    return twin


def _twin_of(module: nn.Module) -> nn.Module:
    twin = type(module).__new__(type(module))
    twin.__setstate__(module.__getstate__())
    return give_own_stand_ins(twin)


def is_pickling_for_a_worker() -> bool:
    frames = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_globals.get("__name__", "").endswith(_SENDERS) for frame, _ in frames)


def _reduced(module: nn.Module, protocol: int) -> Any:
    """Serves as a module's `__reduce_ex__`.

    A copy and a worker process's module stay compiled. Any other pickle has no trace of the stand-ins.
    """
    caller = sys._getframe(2)
    if caller.f_code is copy.copy.__code__ and type(module).__reduce_ex__ is object.__reduce_ex__:
        return _twin_of, (module,)
    reduced = type(module).__reduce_ex__(module, protocol)
    if caller.f_globals.get("__name__") == "copy" or len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    state = {name: x for name, x in reduced[2].items() if not isinstance(x, StandIn) or x.shadows or name != x.name}
    attached = {name: state.pop(name) for name, x in list(state.items()) if isinstance(x, Attachment)}
    if attached and is_pickling_for_a_worker():
        setups = [setup for attachment in attached.values() if (setup := attachment.for_a_worker())]
        return *reduced[:2], (state, setups), None, None, _arrive
    return *reduced[:2], state, *reduced[3:]


def _arrive(module: nn.Module, sent: tuple[dict[str, Any], list[Callable[[nn.Module], None]]]) -> None:
    """Restores a module's state in a worker, and lets each attachment set itself up again."""
    module.__setstate__(sent[0])
    for setup in sent[1]:
        setup(module)


def _plain_replica(module: nn.Module) -> nn.Module:
    """Makes an `nn.DataParallel` replica with no stand-ins or attachments.

    A replica starts as a copy of the module's `__dict__`, whose stand-ins are bound to the module's own weights.
    """
    replica: nn.Module = getattr(type(module), _compat.REPLICATE)(module)
    for name in [name for name, item in vars(replica).items() if isinstance(item, Attachment)]:
        delattr(replica, name)
    for stand_in in [item for item in vars(replica).values() if isinstance(item, StandIn)]:
        stand_in.remove(replica)
        getattr(stand_in.replacement, "on_replica", lambda: None)()
    return replica
