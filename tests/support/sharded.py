"""One rank of a two-process run: python -m tests.support.sharded CASE... RANK RENDEZVOUS_FILE"""

import copy
import datetime
import faulthandler
import os
import sys
import warnings

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ragged_compile
from tests.support.checks import compiled_copy, step_of, work_of
from tests.support.models import DECODER, batch_of, keep_of, labelled, stock

LENGTHS = [[[13, 2, 3], [4, 21, 1, 9], [8, 2]], [[3, 3, 17, 5], [6, 6], [9, 1]]]  # in the second, rank 1 has no padding


def llama(**settings):
    torch.manual_seed(0)
    return stock("llama", "AutoModelForCausalLM", **DECODER | {"vocab_size": 98} | settings).train()


def local_step(model, batch):
    loss, gradients = step_of(model, batch, lambda out: out.loss)
    return loss, {name: x.to_local() if hasattr(x, "to_local") else x for name, x in gradients.items()}


def assert_trains(model, eager, lengths, tolerance=1e-4, packs=True):
    for own in lengths:
        batch = labelled(batch_of(keep_of(own)))
        torch.testing.assert_close(
            local_step(model, batch), local_step(eager, batch), atol=tolerance, rtol=10 * tolerance
        )
        with torch.no_grad():
            for weight in (weight for each in (model, eager) for weight in each.parameters() if weight.requires_grad):
                weight -= 0.1 * weight.grad
    packed, padded = (work_of(lambda each=each: local_step(each, batch)).linear for each in (model, eager))
    assert (packed < 0.7 * padded) == packs, (packed / padded, ragged_compile.stats(model))
    assert list(get_model_state_dict(model)) == list(get_model_state_dict(eager))


def shard(model, **settings):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)), **settings)
    return model


def fsdp(rank):
    """A layer's weights must be whole only while it runs."""
    eager, sizes = llama(), []
    model = shard(compiled_copy(eager, strict=True))
    assert_trains(model, shard(eager), LENGTHS[rank])
    assert ragged_compile.stats(model).graphs == 1
    weights = [layer._get_fsdp_state()._fsdp_param_group.fsdp_params[0].unsharded_param for layer in model.model.layers]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append([bool(w.untyped_storage().size()) for w in weights]) or x, lambda x: x
    ):
        local_step(model, labelled(batch_of(keep_of([5, 2]))))
    assert set(map(tuple, sizes)) == {(False, False), (True, False), (False, True)}


def one_rank_falls_back(rank):
    eager = llama(use_cache=False)
    model = shard(copy.deepcopy(eager))
    warnings.filterwarnings("ignore", ".*nothing-to-gain")  # That is true of the rank that computes every row.
    ragged_compile.compile(model, compiler="eager", pad_rows="exact" if rank else "auto")
    assert_trains(model, shard(eager), LENGTHS[rank], packs=not rank)
    assert_trains(ragged_compile.restore(model) if rank else model, eager, LENGTHS[rank], packs=not rank)


def checkpoints_and_mixed_precision(rank):
    eager, policy = llama(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    eager.gradient_checkpointing_enable()
    model = shard(compiled_copy(eager, strict=True), mp_policy=policy)
    assert_trains(model, shard(eager, mp_policy=policy), LENGTHS[rank][::2], tolerance=2e-2)


def as_accelerate_shards(rank):
    eager, mesh = llama(use_cache=False), dist.init_device_mesh("cpu", (2,))
    model = compiled_copy(eager, strict=True)
    for each in model, eager:
        for modules in (*each.model.layers, each.model.embed_tokens, [each.model.norm, each.lm_head], each):
            fully_shard(modules, mesh=mesh)
    assert_trains(model, eager, LENGTHS[rank])


def inductor_and_evaluation(rank):
    eager = llama(use_cache=False)
    model = shard(compiled_copy(eager, compiler="auto", strict=True), reshard_after_forward=False)
    assert_trains(model, shard(eager, reshard_after_forward=False), LENGTHS[rank][::2])
    batch = labelled(batch_of(keep_of(LENGTHS[rank][0])))
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(model.eval()(**batch).loss, eager.eval()(**batch).loss)


def tensor_parallel(rank):
    plan = {
        f"model.layers.*.{name}_proj": ColwiseParallel()
        for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    }
    plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    plan |= {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    eager, mesh = llama(use_cache=False), dist.init_device_mesh("cpu", (2,))
    model = parallelize_module(compiled_copy(eager, strict=True), mesh, plan)
    assert_trains(model, parallelize_module(eager, mesh, plan), LENGTHS[0])
    twins = copy.deepcopy(model), copy.deepcopy(eager)
    assert_trains(model, eager, LENGTHS[0][:1])
    assert_trains(*twins, LENGTHS[0][:1])


def main(*cases, rank, file):
    faulthandler.dump_traceback_later(240, exit=True)
    warnings.simplefilter("error", ragged_compile.FallbackWarning)
    dist.init_process_group("gloo", f"file://{file}", datetime.timedelta(seconds=120), 2, rank)
    for case in cases:
        globals()[case](rank)
    dist.barrier()
    os._exit(0)  # a sharded model that outlives its group may hang as it goes


if __name__ == "__main__":
    main(*sys.argv[1:-2], rank=int(sys.argv[-2]), file=sys.argv[-1])
