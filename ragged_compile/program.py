"""What the passes hand to the runtime: a rewritten graph, as frozen data that can be pickled.

A call's values lie in numbered *slots*, of which the first hold its arguments. Each step reads some and fills others.
"""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from ragged_compile.kernels.cpu.instructions import RowProgram
from ragged_compile.ops.select import Selector

Slots = tuple[int, ...]


class Kind(enum.Enum):
    EAGER = enum.auto()
    SELECT = enum.auto()
    PIECE = enum.auto()
    RUN = enum.auto()


@dataclasses.dataclass(frozen=True)
class Spec:
    """A tensor that a piece may take. Axis `token_dim`, if any, is its entry in `shape` times the token count."""

    shape: tuple[int, ...]
    token_dim: int | None
    dtype: torch.dtype
    device: torch.device
    stride: tuple[int, ...] | None = None  # None: made contiguous on entry

    def sizes(self, tokens: Any) -> list[Any]:
        return [size * tokens if dim == self.token_dim else size for dim, size in enumerate(self.shape)]

    @property
    def view_sizes(self) -> list[int]:
        return [-1 if dim == self.token_dim else size for dim, size in enumerate(self.shape)]


@dataclasses.dataclass(frozen=True)
class Value:
    """A value of some `Code`. Its inputs are numbered first, and then its operations' results."""

    index: int


@dataclasses.dataclass(frozen=True)
class Operation:
    op: str | Callable[..., Any]  # as `pkgutil.resolve_name` reads it; only a model's own custom backward has no name
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Code:
    """A graph. Equal layers have equal code."""

    inputs: int
    operations: tuple[Operation, ...]
    outputs: tuple[Any, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    kind: ClassVar[Kind]

    inputs: Slots
    outputs: Slots
    frees: Slots = ()  # the slots that no later step reads
    row_set: int = 0  # of a piece, or of a mixer's output
    checkpoint: int | None = None  # neighbours with one number are recomputed together in the backward


@dataclasses.dataclass(frozen=True, kw_only=True)
class EagerStep(Step):
    """Work on padded tensors, and plan, pack and unpack."""

    kind = Kind.EAGER
    code: Code


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelectStep(Step):
    """Gives `arguments` to the program's selector."""

    kind = Kind.SELECT
    arguments: tuple[Any, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PieceStep(Step):
    """With `prepare`, which takes the inputs that are weights, `code` takes the other inputs and then its results."""

    kind = Kind.PIECE
    code: Code
    specs: tuple[Spec, ...]  # of the code's inputs
    to_compile: Code | None  # what Inductor is given; None if compiling wouldn't pay
    prepare: Code | None = None
    native: RowProgram | None = None  # the whole step, for the C++ kernels
    packs_ahead: bool = False  # the weights of its products are frozen


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunStep(Step):
    """A mixer's ragged op."""

    kind = Kind.RUN
    operation: Operation
    results: tuple[int, ...]  # which of the op's results are the outputs
    plan: str
    layer: str  # its name in reports
    is_capturable: bool  # it can read its plan from a `StaticPlan`


Size = int | str  # a number, or the source of a function of a `Signature`'s sizes


@dataclasses.dataclass(frozen=True)
class TensorType:
    shape: tuple[Size, ...]
    stride: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device


@dataclasses.dataclass(frozen=True)
class Signature:
    """How the arguments vary from call to call."""

    sizes: Slots  # the integer arguments from which all that varies follows
    arguments: tuple[Size | TensorType | None, ...]  # None: it doesn't follow from those


@dataclasses.dataclass(frozen=True)
class Program:
    """`head` runs up to select, and `body` after the runner has chosen each row set's size."""

    arguments: int
    initial: tuple[Any, ...]  # what the slots after the arguments hold at first: constants, or None
    outputs: Slots
    weights: frozenset[int]  # the arguments that are the model's state
    specs: Mapping[int, Spec]  # of the slots that pieces read
    plans: Mapping[str, Slots]
    selector: Selector
    head: tuple[Step, ...]
    body: tuple[Step, ...]
    why_no_capture: str | None  # None: its row sets were made to suit CUDA graphs
    signature: Signature | None  # given if they were
