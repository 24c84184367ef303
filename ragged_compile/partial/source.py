"""The recipe of a graph's outputs: the padded graph, run again as its call would have run it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.attention import SDPBackend, sdpa_kernel

from ragged_compile import _compat
from ragged_compile.core.autocast import State, autocast_state
from ragged_compile.core.random_state import RandomState
from ragged_compile.core.rounding import with_a_margin
from ragged_compile.partial import habit
from ragged_compile.partial.dispatch import LEAST_COPY_LIMIT
from ragged_compile.partial.finish import operands_of
from ragged_compile.partial.recipe import Recipe, TooLate, copy_of, is_small
from ragged_compile.partial.tensor import Partial

_SMALL_STATE = 1 << 16  # A buffer of up to this many bytes is copied in each call, since models do write to buffers.


@dataclasses.dataclass(frozen=True)
class Rerun:
    """Runs a padded graph again, under the autocast and the random state of the original call.

    It writes only to copies, and leaves the random generators as it found them. A graph holds no print or log message,
    so none is repeated. `written` and `learned` are the positions of the arguments that the graph writes to, and of
    those that need gradients.
    """

    padded: Callable[..., Sequence[Any]]
    autocast: State
    random_state: RandomState | None
    written: Sequence[int] = ()
    learned: Sequence[int] = ()
    is_sharded: bool = False

    @contextlib.contextmanager
    def _as_in_the_call(self, arguments: Sequence[Any]) -> Iterator[None]:
        if self.is_sharded:
            raise TooLate("the model is sharded, and one rank can't run it alone")
        with contextlib.ExitStack() as stack:
            if self.random_state:
                stack.enter_context(RandomState(arguments))
                self.random_state.restore()
            stack.enter_context(autocast_state(self.autocast))
            stack.enter_context(torch.set_grad_enabled(bool(self.learned)))
            yield

    def _run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        with self._as_in_the_call(arguments):
            return self.padded(*[x.clone() if at in self.written else x for at, x in enumerate(arguments)])

    def _with_leaves(self, arguments: Sequence[Any]) -> list[Any]:
        return [x.detach().requires_grad_() if at in self.learned else x for at, x in enumerate(arguments)]

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        """Runs the graph.

        One that was traced with gradients may need them for a hook, but saves nothing for a backward.
        """
        with _compat.ordinary_dispatch(with_overrides=True):  # A quantised weight needs its overrides.
            if not self.learned:
                return self._run(arguments)
            with _compat.saving_nothing():
                return self._run(self._with_leaves(arguments))

    def gradients(
        self, arguments: Sequence[Any], position: int, gradient: Tensor, sources: Mapping[int, Tensor | None]
    ) -> list[Tensor | None]:
        """Backpropagates `gradient` from the output at `position`, and returns the gradient of each of its `sources`.

        Those are numbered and given as by `late_gradients.guard`. The gradient stops at an earlier output, and goes on
        from that output's own tensor, so that a caller sees it pass there.
        """
        is_twice, given = torch.is_grad_enabled(), self._with_leaves(arguments)
        with torch.enable_grad(), _compat.outside_checkpoints(), sdpa_kernel(SDPBackend.MATH) if is_twice else _NOTHING:
            for at, real in sources.items() if is_twice else ():
                if real is not None:  # This sum has the held tensor's values, and the real one's history.
                    given[at] = arguments[at].detach() + (real - real.detach())
            outputs = self._run(given)
            stopped: dict[int, Tensor] = {}
            hooks = [_stop_at(outputs[~at], at, stopped) for at in sources if at < 0]
            inputs = [at for at in sources if at >= 0]
            wanted = [given[at] for at in inputs]
            found = torch.autograd.grad(outputs[position], wanted, gradient, create_graph=is_twice, allow_unused=True)
        for hook in hooks:
            hook.remove()
        return list(map((stopped | dict(zip(inputs, found, strict=True))).get, sources))


_NOTHING = contextlib.nullcontext()


def _stop_at(output: Tensor, key: int, stopped: dict[int, Tensor]) -> Any:
    """Adds a hook that stores the output's gradient in `stopped[key]` and passes on zeros, and returns its handle."""
    number = output.output_nr

    def stop(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        if (own := gradients[number]) is None:
            return gradients
        stopped[key] = own
        return (*gradients[:number], torch.zeros_like(own), *gradients[number + 1 :])

    assert output.grad_fn
    return output.grad_fn.register_prehook(stop)


def source_of(
    rerun: Callable[..., Sequence[Any]],
    arguments: Sequence[Any],
    state: frozenset[int],
    output_bytes: int,
    tolerance: float,
) -> Recipe:
    """Makes the recipe of one call's outputs.

    It copies the call's small inputs, as a caller may refill them, and borrows the weights and whatever is large.
    `state` has the positions of the arguments that are the model's own.
    """
    held, borrowed, limit = list(arguments), [], max(output_bytes, LEAST_COPY_LIMIT)
    for at, x in enumerate(arguments):
        kind = type(x)
        if kind is Parameter:
            borrowed.append(at)
        elif kind is Partial:
            held[at] = x.memory.operand(x.draft)
        elif isinstance(x, Tensor) and is_small(x, _SMALL_STATE if at in state else limit):
            held[at] = copy_of(x)
        elif isinstance(x, Tensor):
            held[at] = x.detach() if kind is Tensor and x.grad_fn else x
            borrowed.append(at)
    return Recipe(rerun, held, borrowed, with_a_margin(tolerance))


def late_gradients(
    source: Recipe, origins: Mapping[int, Sequence[habit.Origin]],
    position: int, gradient: Tensor, sources: Mapping[int, Tensor | None],
) -> list[Tensor | None]:  # fmt: skip
    """Backpropagates a gradient that has reached an output's missing rows, which counts as a read of them."""
    assert isinstance(source.function, Rerun)
    try:
        is_twice = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_twice):
            found = source.function.gradients(operands_of(source), position, gradient, sources)
    except TooLate as cause:
        raise habit.late_read(origins[position], str(cause)) from None
    habit.note_read(origins[position], was_finished=True)
    return found
