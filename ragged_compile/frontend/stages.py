"""Shows each stage of a compile to whoever is looking: `explain`, the logs, TORCH_TRACE or depyf."""

import copy
import dataclasses
import logging

from torch import fx

from ragged_compile import _compat
from ragged_compile.frontend.listing import Line, Lister
from ragged_compile.integrations import depyf

log = logging.getLogger("ragged_compile.stages")
NAMES = ("lower", "simplify", "find-attention", "read-masks", "pack", "split")


@dataclasses.dataclass(frozen=True)
class Stage:
    """The listing of a graph after one pass."""

    name: str
    lines: list[Line]


class Stages:
    """The observer of one graph's passes. With `keep`, it also stores each listing for `explain`."""

    def __init__(self, keep: bool) -> None:
        self._keep, self._lister = keep, Lister()
        self.kept: list[Stage] = []

    def fork(self) -> "Stages":
        """Returns a copy for one variant to go on with, since a graph's variants share its first stages."""
        other = Stages(self._keep)
        other._lister, other.kept = self._lister.fork(), list(self.kept)
        return other

    def observe(self, name: str, module: fx.GraphModule) -> None:
        """Shows the graph after the stage `name`. It makes no listing unless something wants one."""
        label = f"ragged_{NAMES.index(name) + 1}_{name.replace('-', '_')}"
        if depyf.is_dumping():  # Later passes change this graph, so depyf gets a copy.
            depyf.dump(label, fx.GraphModule(module, copy.deepcopy(module.graph)))
        for_torch = _compat.wants_graph_code()
        if not (self._keep or for_torch or log.isEnabledFor(logging.DEBUG)):
            return
        stage = Stage(name, self._lister.lines(module.graph))
        code = "\n".join(line.text for line in stage.lines)
        log.debug("===== %s =====\n%s", label, code)
        if for_torch:
            _compat.log_graph_code(label, code)
        if self._keep:
            self.kept.append(stage)
