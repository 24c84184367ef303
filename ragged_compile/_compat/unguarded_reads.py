"""What a trace reads with no guard, as Dynamo takes it to be fixed for the life of a process."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ragged_compile._compat import patches
from ragged_compile._compat.features import SAVING

with SAVING.needs():
    from torch._dynamo.variables import PythonModuleVariable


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

    def note(module: str | None, name: str) -> None:
        if (read := Read(module, name)) not in reads:
            reads[read] = read.fact()

    def before_inlining(translator: Any, parent: Any, code: Any, names: Any, *args: Any, **kwargs: Any) -> None:
        if code is type(os.environ).__getitem__.__code__ and names["key"].is_python_constant():
            note(None, str(names["key"].as_python_constant()))

    def before_call(translator: Any, function: Any, args: Any, kwargs: Any) -> None:
        is_lookup = len(args) > 1 and _looks_a_name_up(function) and args[1].is_python_constant()
        if is_lookup and isinstance(args[0].realize(), PythonModuleVariable):
            note(args[0].value.__name__, str(args[1].as_python_constant()))

    def before_builtin(translator: Any, instruction: Any) -> None:
        if home := translator.f_globals.get("__name__"):
            note(home, instruction.argval)

    with (
        patches.ENVIRONMENT_READS.applied(preceded_by(before_inlining)),
        patches.MODULE_READS.applied(preceded_by(before_call)),
        patches.BUILTIN_READS.applied(preceded_by(before_builtin)),
    ):
        yield reads


def preceded_by(observe: Callable[..., None]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a patch that shows a method's arguments to `observe`, and changes nothing."""

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        def method(*args: Any, **kwargs: Any) -> Any:
            observe(*args, **kwargs)
            return stock(*args, **kwargs)

        return method

    return wrap


def _looks_a_name_up(function: Any) -> bool:
    function = function.realize()
    is_builtin = "Builtin" in type(function).__name__ and function.is_python_constant()
    return is_builtin and function.as_python_constant() in (getattr, hasattr)
