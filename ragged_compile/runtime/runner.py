"""Runs one call: select, dispatch, then the program's body."""

from collections.abc import Sequence
from typing import Any

from ragged_compile import _ledger
from ragged_compile._options import Options
from ragged_compile.runtime.program import Program, run_steps


class Runner:
    def __init__(self, program: Program, options: Options) -> None:
        self.program = program

    def __call__(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        values, selection = self.program.select(arguments)
        run_steps(self.program.body, values, selection.sizes)
        for space, (rows, columns), count in zip(
            selection.selector.spaces, selection.shapes, selection.counts, strict=True
        ):
            if space.packed.terms:
                _ledger.count("padded_tokens", rows * columns)
                _ledger.count("packed_tokens", count)
        return self.program.outputs(values)
