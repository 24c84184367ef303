"""Keeps the forms of one function that were compiled for symbolic sizes, and finds the one that serves a call.

Compiling for a symbolic size may add guards on it, such as "more than 30". Dynamo never sees those, so they are
checked here, and sizes that fail them get a form of their own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ragged_compile import _compat
from ragged_compile.core import running
from ragged_compile.core.remarks import Reason, Remark, UnavailableError, first_line

_SIZES_REMEMBERED = 4096

Compiled = Callable[..., Any]
Compile = Callable[[_compat.FakeTensorMode, list[Any]], Compiled]  # It is given a fake mode and that mode's sizes.


class BySize:
    """The compiled forms of one function.

    `find(*sizes)` returns one that serves those sizes, and compiles if none does.
    """

    def __init__(self, compile_for: Compile, typical: Sequence[int] = ()) -> None:
        """Compiles nothing yet.

        With `typical` sizes, the first form will be for those, whatever the first call's are.
        """
        self._compile_for, self._typical = compile_for, typical
        self._forms: list[tuple[Compiled, Callable[..., bool]]] = []
        self.find = functools.lru_cache(_SIZES_REMEMBERED)(self._find)

    def _known(self, sizes: Sequence[int]) -> Compiled | None:
        return next((compiled for compiled, serves in self._forms if serves(*sizes)), None)

    def _add(self, hints: Sequence[int]) -> Compiled:
        mode, sizes = _compat.symbolic_sizes(hints)
        compiled = self._compile_for(mode, sizes)
        self._forms.append((compiled, _compat.size_test(mode, sizes)))
        return compiled

    def _find(self, *sizes: int) -> Compiled:
        if found := self._known(sizes):  # This takes no lock, so a new size never waits for another model's compile.
            return found
        with _compat.compiling(), running.compiling():
            if self._typical and not self._forms:
                self._add(self._typical)
            return self._known(sizes) or self._add(sizes)


def without_inductor(what: str, error: Exception, compiler: str) -> Remark:
    """Words the remark for work that Inductor failed on. It raises if the option `compiler` insists on Inductor."""
    cause = f"Inductor couldn't compile {what} ({first_line(error)})"
    if compiler == "inductor":
        raise UnavailableError(f"{cause}. compiler='auto' or 'eager' runs without it.") from error
    return Remark(Reason.EAGER_PIECES, f"{cause}, so that runs packed but uncompiled")
