"""A reentrant checkpoint gives gradients only through its operands and results, and so must its compiled form."""

import pytest
import torch

import ragged_compile
from tests.models.test_training import Checkpointed
from tests.support.checks import assert_same, compiled_copy, step_of
from tests.support.models import DECODER, batches, labelled, stock

pytestmark = pytest.mark.filterwarnings("ignore:.*(None of the inputs|no-attention|pad-rows-read)")


def assert_steps_alike(eager, batch, loss_of):
    model = compiled_copy(eager)
    assert_same(step_of(model, batch, loss_of), step_of(eager, batch, loss_of), tolerance=1e-3)
    assert ragged_compile.stats(model).graphs


def test_layers_behind_frozen_embeddings_get_no_gradient():
    class WithAHead(Checkpointed):
        def forward(self, **batch):
            return super().forward(**batch)[:, 0] @ self.position.weight[0]

    eager = WithAHead(reentrant=True)
    eager.token.requires_grad_(False)
    assert_steps_alike(eager, batches()[0], torch.sum)
    assert eager.layers[0].mix.weight.grad is None


@pytest.mark.parametrize("reentrant", [True, False])
def test_router_logits_that_are_collected_inside_it(reentrant):
    experts = dict(num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0, num_hidden_layers=1)
    eager = stock("mixtral", "AutoModelForCausalLM", **DECODER | experts).train()
    eager.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_steps_alike(eager, labelled(batches()[0]), lambda out: out.loss)
