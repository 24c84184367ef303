"""Describes a Python object so that the same object in another process has the same description.

Dynamo guards on classes and functions by their addresses. Here their names and their code stand for those.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch

_VERSIONED = {"torch", "ragged_compile", *sys.stdlib_module_names}  # A saved program notes their versions.
_PLAIN = type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device


class Unportable(Exception):
    """Something can't be carried to another process. The message says what."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _is_constant(item: Any) -> bool:
    """Tells whether an item is plain data. Older Dynamos don't guard on such a default or class attribute."""
    return type(item) in _PLAIN or (type(item) in (tuple, list) and all(map(_is_constant, item)))


def digest_of_code(code: types.CodeType) -> str:
    """Returns a hash of a code object, in which comments, line numbers and the file's path don't count."""
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return digest(code.co_code, code.co_exceptiontable, names, counts, Describer().describe(code.co_consts))


class Describer:
    """A describer of objects. It caches each class's description, so don't keep one: a class may be patched later."""

    def __init__(self) -> None:
        self._classes: dict[type, str] = {}
        self.packages: set[str] = set()  # These are the packages of all that it has described.

    def _name(self, item: Any) -> str:
        module = getattr(item, "__module__", None) or ""
        self.packages.add(module.partition(".")[0])
        return f"{'__main__' if module == '__mp_main__' else module}.{getattr(item, '__qualname__', '')}"

    def _function(self, item: Any) -> list[str]:
        """Returns the hashes and constant defaults of a function or a descriptor, and of what it wraps."""
        inner = [getattr(item, name, None) for name in ("__func__", "fget", "func")]
        descriptors = staticmethod | classmethod | property | functools.cached_property | functools.partialmethod
        if isinstance(item, descriptors):
            return [each for part in inner for each in self._function(part)]
        if not (inspect.isfunction(item) or isinstance(item, functools._lru_cache_wrapper)):
            return []
        own = []
        if inspect.isfunction(item):
            defaults = [*(item.__defaults__ or ()), *(item.__kwdefaults__ or {}).values()]
            # Functions that one factory has made, as torch's poolings are, differ only in their names.
            own = [item.__name__, digest_of_code(item.__code__), *map(repr, filter(_is_constant, defaults))]
        return own + self._function(vars(item).get("__wrapped__"))

    def _patches_of_torch(self, kind: type) -> list[tuple[str, list[str]]]:
        """Describes the methods of a class's `torch.nn` bases that other code has replaced."""
        layers = [x for x in kind.__mro__ if x.__module__.startswith("torch.nn.") and x is not torch.nn.Module]
        functions = [(name, x) for base in layers for name, x in vars(base).items() if inspect.isfunction(x)]
        return [
            (name, self._function(function))
            for name, function in functions
            if not function.__globals__.get("__name__", "").startswith("torch.")
        ]

    def _field_defaults(self, kind: type) -> list[tuple[str, list[str]]]:
        """Describes a dataclass's callable defaults, which Dynamo reads with no guard."""
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        defaults = [(field.name, x) for field in fields for x in (field.default, field.default_factory) if callable(x)]
        return [(name, [self._name(default), *self._function(default)]) for name, default in defaults]

    def _class(self, kind: type) -> str:
        if kind not in self._classes:
            bases = [base for base in kind.__mro__ if self._name(base).partition(".")[0] not in _VERSIONED]
            methods = [
                sorted((name, code) for name, item in vars(base).items() if (code := self._function(item)))
                for base in bases
            ]
            constants = [
                (name, x) for base in bases for name, x in vars(base).items() if name[0] != "_" and _is_constant(x)
            ]
            if bases and issubclass(kind, enum.Enum):  # Dynamo looks a member up by its name or value with no guard.
                constants += [(name, self.describe(member.value)) for name, member in kind.__members__.items()]
            methods += [[(name, [repr(x)]) for name, x in constants]] * bool(constants)
            methods += [[("bases", list(map(self._name, kind.__mro__[1:])))]] * bool(bases)
            if others := [*self._patches_of_torch(kind), *self._field_defaults(kind)]:
                methods.append(others)
            self._classes[kind] = self._name(kind) + f" {digest(methods)}" * bool(methods)
        return self._classes[kind]

    def describe(self, item: Any) -> str:
        """Returns a text that holds no address and changes when the item does. It may raise `Unportable`."""
        if type(item) in _PLAIN:
            return repr(item)
        if isinstance(item, type):
            return self._class(item)
        if isinstance(item, types.CodeType):
            return f"code {item.co_name} {digest_of_code(item)}"
        if isinstance(item, types.ModuleType):
            self.packages.add(item.__name__.partition(".")[0])
            return f"module {item.__name__}"
        if isinstance(item, torch.Tensor):
            raise Unportable("a tensor is a constant of the graph")
        return f"{self._class(type(item))}({self._contents(item)})"

    def _contents(self, item: Any) -> str:
        if isinstance(item, enum.Enum):
            return f"{item.name}, {self.describe(item.value)}"
        if isinstance(item, tuple | list):
            return ", ".join(map(self.describe, item))
        if isinstance(item, set | frozenset):
            return ", ".join(sorted(map(self.describe, item)))
        if isinstance(item, Mapping):
            return self._contents(list(item.items()))
        if inspect.ismethod(item):
            return self.describe(item.__func__)
        if isinstance(item, functools.partial):
            return self._contents((item.func, item.args, item.keywords))
        if getattr(item, "_dynamo_marked_constant", False) is True:
            raise Unportable(f"the result of {self._name(item)} is a constant of the graph")
        if code := self._function(item):
            return f"{self._name(item)} {digest(code)}"
        if dataclasses.is_dataclass(item) and not isinstance(item, torch.nn.Module):
            return self._contents([getattr(item, field.name, None) for field in dataclasses.fields(item)])
        if isinstance(item, torch.nn.Module):  # Dynamo guards on each attribute that it reads.
            return ""
        if " at 0x" not in (text := repr(item)):
            return text
        attributes = getattr(item, "__dict__", {})
        settings = {name: x for name, x in attributes.items() if type(x) in _PLAIN and "prev" not in name}
        # These are settings such as an autocast's, without the previous state that it will restore.
        return f"{self._name(item)} {settings}"
