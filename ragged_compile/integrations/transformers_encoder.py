"""Packs the encoder that `generate` calls itself. Its pad rows become zeros, so the decoder mustn't read them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ragged_compile import _compat
from ragged_compile.core.stand_in import StandIn, meant_plain
from ragged_compile.integrations.targets import Target, is_a

Compile = Callable[[Target, Callable[..., Any]], Callable[..., Any]]  # of that module's `forward`
_STEPS = "_prepare_text_encoder_decoder_kwargs_for_generation", "_prepare_encoder_decoder_kwargs_for_generation"


def _is_the_librarys(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("transformers.")


class _PackedEncoding:
    """Stands in for the step of `generate` that runs the encoder. Other calls of the encoder are left alone."""

    def __init__(self, model: Any, step: str, encoder: StandIn, compiled: Compile) -> None:
        self.model, self.step, self.encoder = model, getattr(model, step), encoder
        self.forward = compiled(Target(encoder.module, self._decoder_reads_pad_rows), encoder.original)
        self.obeys_mask: bool | None = None  # unknown until a batch has padding

    def _decoder_reads_pad_rows(self, args: Any, kwargs: Any) -> bool:
        """A row that sees no key may attend to all. And a user's hook would take a trial step for a real one."""
        mask, hooks = kwargs.get("attention_mask"), _compat.hook_tables(self.model.modules())
        is_hooked = any(not _is_the_librarys(hook) for table in hooks for hook in table.values())
        has_empty_row = mask is not None and not mask.flatten(1).any(1).all()
        return self.obeys_mask is False or self.model.training or is_hooked or has_empty_row

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.encoder.substituted(self.forward):
            prepared = self.step(*args, **kwargs)
            if self._decoder_reads_pad_rows((), prepared) or self._ignores_zeroed_rows(prepared):
                return prepared
            self.obeys_mask = False
            del prepared["encoder_outputs"]  # the step wrote it into its argument
            return self.step(*args, **kwargs)

    def _ignores_zeroed_rows(self, prepared: dict[str, Any]) -> bool:
        """Tried on one decode step: once if they are just the mask's own, and on each call if it is subsampled."""
        encoded, mask = prepared["encoder_outputs"], prepared.get("attention_mask")
        zeroed = encoded[0].eq(0).all(-1)
        are_masked = mask is not None and mask.shape == zeroed.shape and not mask[zeroed.to(mask.device)].any()
        if not zeroed.any() or (are_masked and self.obeys_mask):
            return True
        other = torch.where(zeroed[..., None], encoded[0][~zeroed].mean(0).nan_to_num() + 1, encoded[0])
        try:
            self.obeys_mask = torch.equal(*(self._first_logits(encoded, rows, mask) for rows in (encoded[0], other)))
        except (IndexError, RuntimeError, TypeError, ValueError):  # its decoder takes other inputs
            return False
        return self.obeys_mask

    def _first_logits(self, encoded: Any, rows: Tensor, mask: Tensor | None) -> Tensor:
        outputs = type(encoded)(**dict(encoded) | {next(iter(encoded)): rows})
        tokens = torch.ones(len(rows), 1, dtype=torch.int64, device=rows.device)
        given = {"encoder_outputs": outputs, "attention_mask": mask, "decoder_input_ids": tokens, "use_cache": False}
        with meant_plain():
            return type(self.model).forward(self.model, **given, return_dict=True).logits


def pack_encoder_in_generate(model: Any, compiled: Compile) -> list[StandIn]:
    step = next((name for name in _STEPS if hasattr(type(model), name)), None)
    if not (step and is_a(model, "transformers", "PreTrainedModel") and model.config.is_encoder_decoder):
        return []
    encoder: nn.Module = model.get_encoder()
    if encoder is model or not (added := StandIn.override(encoder, "forward", type(encoder).forward)):
        return []
    return [*added, StandIn.install(model, step, _PackedEncoding(model, step, added[0], compiled))]
