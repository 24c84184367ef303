"""Packs an encoder-decoder's encoder, which `generate` calls directly. The decoder gets a partial tensor from it."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ragged_compile.core.stand_in import StandIn
from ragged_compile.integrations.targets import is_a

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]
_STEPS = "_prepare_text_encoder_decoder_kwargs_for_generation", "_prepare_encoder_decoder_kwargs_for_generation"


class _PackedEncoding:
    """Stands in for the step of `generate` that runs the encoder. Other calls of the encoder are left alone."""

    def __init__(self, model: Any, step: str, encoder: StandIn, compiled: Compile) -> None:
        self.step, self.encoder = getattr(model, step), encoder
        self.forward = compiled(encoder.original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.encoder.substituted(self.forward):
            return self.step(*args, **kwargs)


def pack_encoder_in_generate(model: Any, compiled: Compile) -> list[StandIn]:
    """Makes `generate` run a compiled encoder, and returns the stand-ins that it installed for that."""
    step = next((name for name in _STEPS if hasattr(type(model), name)), None)
    if not (step and is_a(model, "transformers", "PreTrainedModel") and model.config.is_encoder_decoder):
        return []
    encoder: nn.Module = model.get_encoder()
    if encoder is model or not (added := StandIn.override(encoder, "forward", type(encoder).forward)):
        return []
    return [*added, StandIn.install(model, step, _PackedEncoding(model, step, added[0], compiled))]
