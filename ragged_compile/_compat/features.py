"""The parts of this package that lean on torch's private names, and whether each works on the installed torch.

A feature is on if its names are there, and if its probe in `probes.py` sees torch behave as it expects. Without `CORE`
nothing can be compiled. Any other feature that fails is switched off alone. This file uses no private name itself.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import torch

TESTED_VERSIONS = "2.11", "2.13", "2.14", "2.15", "2.16"  # A test keeps these equal to those in requirements/.

_Context = contextlib.AbstractContextManager[object]


class ProbeError(RuntimeError):
    """torch did something other than what a feature relies on."""


def expect(holds: object, what: str) -> None:
    """Raises `ProbeError` unless a probe's condition holds."""
    if not holds:
        raise ProbeError(f"a probe expected that {what}")


@dataclasses.dataclass(eq=False)
class Feature:
    """A part of the package that is switched off as a whole when something that it needs fails."""

    name: str
    loss: str  # It says what happens while the feature is off.
    failure: Exception | None = None

    @property
    def is_on(self) -> bool:
        return self.failure is None

    @contextlib.contextmanager
    def needs(self) -> Iterator[None]:
        """Switches the feature off if the block raises, and swallows the error. Its imports stand in such a block."""
        try:
            yield
        except Exception as error:
            self.failure = self.failure or error

    def optional(self, make: Callable[[], _Context]) -> _Context:
        """Returns the context that `make` gives, or an empty one while the feature is off."""
        return make() if self.is_on else contextlib.nullcontext()

    def __str__(self) -> str:
        return (
            f"the feature {self.name!r} doesn't work on torch {torch.__version__}, so {self.loss} "
            f"({type(self.failure).__name__}: {str(self.failure).strip()[:300]}). "
            f"It is tested on torch {', '.join(TESTED_VERSIONS)}"
        )


CORE = Feature("core", "nothing can be compiled")
PARTIAL = Feature("partial", "every output is computed whole, as under pad_rows='exact'")
SAVING = Feature(
    "saving",
    "programs can't be cached, saved, loaded or compiled in the background, "
    "and a later change to torch's own layers or to an environment variable isn't noticed",
)
SUBSTITUTES = Feature(
    "substitutes",
    "ctc_loss, causal hints, log messages and transformers' checkpoints break the graph, "
    "custom backwards are traced, and nn.TransformerEncoder doesn't zero its pad rows",
)
SHARDING = Feature("sharding", "the hooks of FSDP2 and of tensor parallelism break the graph")
FEW_RECOMPILES = Feature("few_recompiles", "a float that changes, or a second thread, may cause more compiles")
QUICK_TRACING = Feature("quick_tracing", "a first call takes longer")
QUICK_GUARDS = Feature("quick_guards", "each step of generate takes longer")
FEATURES = CORE, PARTIAL, SAVING, SUBSTITUTES, SHARDING, FEW_RECOMPILES, QUICK_TRACING, QUICK_GUARDS
