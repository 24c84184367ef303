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
    """The kinds of step."""

    EAGER = enum.auto()
    SELECT = enum.auto()
    PIECE = enum.auto()
    RUN = enum.auto()


@dataclasses.dataclass(frozen=True)
class Spec:
    """The type of a tensor that a piece may take.

    The size of axis `token_dim`, if there is one, is its entry in `shape` times the token count.
    """

    shape: tuple[int, ...]
    token_dim: int | None
    dtype: torch.dtype
    device: torch.device
    stride: tuple[int, ...] | None = None  # None means that the tensor is made contiguous on entry.

    def sizes(self, tokens: Any) -> list[Any]:
        return [size * tokens if dim == self.token_dim else size for dim, size in enumerate(self.shape)]

    @property
    def view_sizes(self) -> list[int]:
        return [-1 if dim == self.token_dim else size for dim, size in enumerate(self.shape)]


@dataclasses.dataclass(frozen=True)
class Value:
    """A reference to a value of some `Code`. The code's inputs are numbered first, and then its operations' results."""

    index: int


@dataclasses.dataclass(frozen=True)
class Operation:
    """One call of an op, whose arguments may hold `Value`s."""

    # This is a name that `pkgutil.resolve_name` reads. Only a model's own custom backward is held as a function.
    op: str | Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Code:
    """A graph as plain data. Equal layers have equal code."""

    inputs: int
    operations: tuple[Operation, ...]
    outputs: tuple[Any, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """One step of a program, which reads the slots `inputs` and fills the slots `outputs`."""

    kind: ClassVar[Kind]

    inputs: Slots
    outputs: Slots
    frees: Slots = ()  # The slots that no later step reads.
    row_set: int = 0  # The row set of a piece, or of a mixer's output.
    checkpoint: int | None = None  # Neighbouring steps with the same number are recomputed together in the backward.


@dataclasses.dataclass(frozen=True, kw_only=True)
class EagerStep(Step):
    """A step that runs uncompiled: work on padded tensors, and plan, pack and unpack."""

    kind = Kind.EAGER
    code: Code
    # If this is set, the step only gathers the rows of the narrow set `row_set`, by the index in this slot.
    # A CUDA graph can hold such a step.
    narrowing: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelectStep(Step):
    """The step that gives `arguments` to the program's selector, which finds the call's row sets."""

    kind = Kind.SELECT
    arguments: tuple[Any, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PieceStep(Step):
    """A step that runs the per-token work between two mixers.

    If there is a `prepare`, it takes the inputs that are weights, and `code` takes the other inputs followed by the
    results of `prepare`.
    """

    kind = Kind.PIECE
    code: Code
    specs: tuple[Spec, ...]  # The types of the code's inputs.
    to_compile: Code | None  # The code that Inductor is given, or None if compiling wouldn't pay.
    prepare: Code | None = None
    native: RowProgram | None = None  # The whole step, translated for the C++ kernels.
    packs_ahead: bool = False  # The weights of its matrix products are frozen, so they can be packed ahead.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunStep(Step):
    """A step that runs a mixer's ragged op."""

    kind = Kind.RUN
    operation: Operation
    results: tuple[int, ...]  # Which of the op's results are the step's outputs.
    plan: str
    layer: str  # Its name in reports.
    is_capturable: bool  # It can read its plan from a `StaticPlan`, as a CUDA graph requires.


Size = int | str  # A number, or the source code of a function of a `Signature`'s sizes.


@dataclasses.dataclass(frozen=True)
class TensorType:
    """The type of a tensor argument, whose sizes and strides may depend on a `Signature`'s sizes."""

    shape: tuple[Size, ...]
    stride: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device


@dataclasses.dataclass(frozen=True)
class Signature:
    """How a program's arguments vary from call to call."""

    sizes: Slots  # The integer arguments that determine everything that varies.
    arguments: tuple[Size | TensorType | None, ...]  # None stands for an argument that `sizes` don't determine.


@dataclasses.dataclass(frozen=True)
class Program:
    """A rewritten graph. `head` runs up to select, and `body` runs after the runner has chosen each row set's size."""

    arguments: int
    initial: tuple[Any, ...]  # What the slots after the arguments hold at first: constants, or None.
    outputs: Slots
    weights: frozenset[int]  # The arguments that are the model's state.
    specs: Mapping[int, Spec]  # The types of the slots that pieces read.
    plans: Mapping[str, Slots]
    selector: Selector
    head: tuple[Step, ...]
    body: tuple[Step, ...]
    why_no_capture: str | None  # Why it can't use CUDA graphs, or None if its row sets were made to suit them.
    signature: Signature | None  # Only a program that suits CUDA graphs has one.
