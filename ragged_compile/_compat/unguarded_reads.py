"""What a trace reads with no guard, as Dynamo takes it to be fixed for the life of a process."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from torch._dynamo import symbolic_convert, variables

_Translator, _Inliner = symbolic_convert.InstructionTranslatorBase, symbolic_convert.InliningInstructionTranslator


class Read(NamedTuple):
    """Whether a module has a name. With no module, it is of an environment variable."""

    module: str | None
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}" if self.module else f"the environment variable {self.name}"

    def fact(self) -> str:
        """A variable may hold a secret, so only its hash is kept."""
        if self.module:
            return "defined" if hasattr(sys.modules.get(self.module), self.name) else "undefined"
        text = os.environ.get(self.name)
        return (
            "unset"
            if text is None
            else f"set to a value whose hash is {hashlib.sha256(os.fsencode(text)).hexdigest()[:8]}"
        )


@contextlib.contextmanager
def recording_reads() -> Iterator[dict[Read, str]]:
    """Each read, with its fact."""
    reads: dict[Read, str] = {}
    stock_inline, stock_call, stock_builtin = _Inliner.__init__, _Translator.call_function, _Translator.load_builtin

    def note(module: str | None, name: str) -> None:
        if (read := Read(module, name)) not in reads:
            reads[read] = read.fact()

    def inline(translator: Any, parent: Any, code: Any, names: Any, *args: Any, **kwargs: Any) -> None:
        if code is type(os.environ).__getitem__.__code__ and names["key"].is_python_constant():
            note(None, str(names["key"].as_python_constant()))
        stock_inline(translator, parent, code, names, *args, **kwargs)

    def call(translator: Any, function: Any, args: Any, kwargs: Any) -> Any:
        is_lookup = len(args) > 1 and _looks_a_name_up(function) and args[1].is_python_constant()
        if is_lookup and isinstance(args[0].realize(), variables.PythonModuleVariable):
            note(args[0].value.__name__, str(args[1].as_python_constant()))
        return stock_call(translator, function, args, kwargs)

    def builtin(translator: Any, instruction: Any) -> None:
        if home := translator.f_globals.get("__name__"):
            note(home, instruction.argval)
        stock_builtin(translator, instruction)

    with (
        mock.patch.object(_Inliner, "__init__", inline),
        mock.patch.object(_Translator, "call_function", call),
        mock.patch.object(_Translator, "load_builtin", builtin),
    ):
        yield reads


def _looks_a_name_up(function: Any) -> bool:
    function = function.realize()
    is_builtin = "Builtin" in type(function).__name__ and function.is_python_constant()
    return is_builtin and function.as_python_constant() in (getattr, hasattr)
