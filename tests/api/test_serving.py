"""What a server does to a model."""

import copy
import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ragged_compile
from ragged_compile import _compat
from ragged_compile.ops import attention_plan
from ragged_compile.passes import pipeline
from ragged_compile.passes.lower import trace
from tests.support.checks import assert_same, check_packs, check_padded, compiled_copy, real_of, run_both
from tests.support.models import WIDTH, Encoder, batch_of, batches, keep_of, key_mask


def call_from_threads(eager, model, calls=64):
    given = [batch_of(keep_of(torch.randint(1, 15, (1 + i % 4,)).tolist(), 15)) for i in range(calls)]

    def call(batch):
        with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=64):  # newer releases keep it per thread
            return model(**batch)

    with torch._dynamo.config.patch(recompile_limit=64), ThreadPoolExecutor(8) as pool:
        results = list(pool.map(call, given))
    for got, batch in zip(results, given, strict=True):
        assert_same(got, eager(**batch), real_of(batch))
    assert ragged_compile.stats(model).packed_calls == calls


@pytest.mark.parametrize("entry", ["compile", "backend"])
def test_eight_threads_from_a_cold_start(entry):
    eager = Encoder()
    call_from_threads(eager, compiled_copy(eager, entry))


def paused_in_guards(pool, cache_entry, call):
    """Starts the call, and stops it in this entry's guards. Returns what finishes it."""
    reached, resume = threading.Event(), threading.Event()
    cache_entry.guard_manager.root.add_lambda_guard(lambda _: reached.set() or resume.wait(60), ["pause"], None)
    future = pool.submit(torch.no_grad()(call))
    assert reached.wait(60)
    return lambda: resume.set() or future.result()


def test_a_thread_finds_its_graph_when_another_hits_it_meanwhile():
    eager, given = Encoder(layers=1), [batches()[0], batch_of(keep_of([3], 5))]
    model = compiled_copy(eager)
    run_both(eager, model, given)
    entry = model.forward.replacement
    code = torch._dynamo.eval_frame.innermost_fn(entry._copies.compiled(entry.function, ())).__code__
    front, back = torch._dynamo.eval_frame._debug_get_cache_entry_list(code)
    batch = given[back.compile_id.frame_compile_id]
    with ThreadPoolExecutor(2) as pool:
        finishers = [paused_in_guards(pool, entry, lambda: model(**batch)) for entry in (back, front)]
        for finish in finishers:
            assert_same(finish(), eager(**batch), real_of(batch))
    stats = ragged_compile.stats(model)
    assert (stats.graphs, stats.packed_calls) == (2, 4)


def test_a_model_is_served_while_another_is_lowered(monkeypatch):
    eager, batch, run, served = Encoder(layers=1), batches()[0], trace._Interpreter.run, []
    warmed = compiled_copy(eager)
    warmed(**batch)

    def run_after_a_request(*arguments):
        with ThreadPoolExecutor(1) as pool:
            served.append(pool.submit(torch.no_grad()(warmed), **batch).result(60))
        return run(*arguments)

    monkeypatch.setattr(trace._Interpreter, "run", run_after_a_request)
    compiled_copy(eager, strict=True)(**batch)
    assert_same(served[0], eager(**batch), real_of(batch))
    assert ragged_compile.stats(warmed).packed_calls == 2


@pytest.mark.thorough
def test_twelve_models_of_one_class_all_pack():
    for index in range(12):
        check_packs(Encoder(width=8 + 4 * index, layers=1), batches()[:1])


@pytest.mark.thorough
def test_twelve_models_with_one_decorated_forward_all_pack():
    class Model(Encoder):
        forward = ragged_compile.compile(Encoder.forward, compiler="eager")

    for index in range(12):
        model, batch = Model(width=8 + 4 * index, layers=1), batches()[0]
        assert_same(model(**batch), Encoder.forward(model, **batch), real_of(batch))
        assert ragged_compile.stats(model).packed_calls == 1


@pytest.mark.parametrize("entry", ["compile", "backend"])
def test_hitting_the_recompile_limit_is_told(entry, monkeypatch):
    monkeypatch.setattr(_compat.dynamo, "RECOMPILE_LIMIT", 1)
    eager = Encoder(layers=1)
    model = compiled_copy(eager, entry)
    with (
        torch._dynamo.config.patch(recompile_limit=1),
        pytest.warns(ragged_compile.FallbackWarning, match="limit"),
    ):
        run_both(eager, model, [batches()[0], batch_of(keep_of([3], 5))])
    assert ragged_compile.stats(model).fallbacks == {"recompile-limit": 1}


def update_weights(model):
    """In place, behind autograd's back, replaced, loaded, and a whole layer."""
    torch.manual_seed(1)
    yield model.layers[0].mix.weight.mul_(2)
    yield model.layers[0].qkv.weight.data.add_(0.1)
    model.layers[1].mix.weight.data = torch.randn(WIDTH, WIDTH)
    yield
    model.token.weight = nn.Parameter(torch.randn_like(model.token.weight))
    yield
    yield model.load_state_dict(Encoder().state_dict(), assign=True)
    model.layers[0].mix = nn.Linear(WIDTH, WIDTH)
    yield


def check_weight_updates(**options):
    eager, batch = Encoder(), batches()[0]
    model, kept = compiled_copy(eager, **options), []
    model(**batch)
    for _ in update_weights(model):
        kept += [parameter.data for parameter in model.parameters()]  # so that no address is used twice
        eager.load_state_dict(model.state_dict())
        run_both(eager, model, [batch])
    assert ragged_compile.stats(model).packed_calls == 7
    return model


def test_the_next_call_uses_updated_weights():
    check_weight_updates()


def test_a_deep_copy_is_compiled_and_uses_its_own_weights():
    eager, batch = Encoder(), batches()[0]
    model = compiled_copy(eager)
    model(**batch)
    twin = copy.deepcopy(nn.Sequential(model))[0]
    twin.token.weight.mul_(3)
    with pytest.warns(ragged_compile.FallbackWarning, match="bypassed"):
        expected = Encoder.forward(twin, **batch)
    assert_same(twin(**batch), expected, real_of(batch))
    run_both(eager, model, [batch])
    assert ragged_compile.stats(twin).packed_calls == 1


def test_a_pickle_holds_the_plain_model():
    eager, batch = Encoder(), batches()[0]
    model = compiled_copy(eager)
    model(**batch)
    saved = io.BytesIO()
    torch.save(model, saved)
    assert b"ragged_compile" not in pickle.dumps(model)
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    model.token.weight.zero_()
    assert_same(loaded(**batch), eager(**batch))
    run_both(eager, ragged_compile.compile(loaded, compiler="eager"), [batch])
    assert ragged_compile.stats(loaded).packed_calls == 1


def test_a_data_parallel_replica_uses_its_own_weights_and_says_that_it_runs_padded():
    model, batch = compiled_copy(Encoder(layers=1)), batches()[0]
    with pytest.warns(ragged_compile.FallbackWarning, match="Use DistributedDataParallel"):
        replica = model._replicate_for_data_parallel()
    replica._modules = dict(
        model._modules, layers=nn.ModuleList(x._replicate_for_data_parallel() for x in model.layers)
    )
    replica.token = nn.Embedding(97, WIDTH)
    assert_same(replica(**batch), Encoder.forward(replica, **batch))
    with pytest.raises(ragged_compile.NotPackedError, match="data-parallel"):
        compiled_copy(Encoder(), strict=True)._replicate_for_data_parallel()
    assert vars(ragged_compile.restore(model)).keys() == vars(Encoder()).keys()


def test_a_model_under_another_librarys_wrapper_is_still_reached():
    eager, batch = Encoder(layers=1), batches()[0]
    model = compiled_copy(eager)
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)  # as accelerate does for mixed precision
    run_both(eager, model, [batch])
    assert ragged_compile.verify(model, **batch).packed
    assert ragged_compile.stats(model).packed_calls == 1
    run_both(eager, ragged_compile.restore(model), [batch], real=None)
    with pytest.raises(ValueError, match="isn't compiled"):
        ragged_compile.stats(model)


def test_equal_calls_of_a_users_random_op_stay_apart():
    @torch.library.custom_op("tests::noise", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(x)

    noise.register_fake(torch.empty_like)
    model = compiled_copy(Encoder(layers=1, head=lambda x, keep: noise(x[:, 0]) - noise(x[:, 0])))
    assert model(**batches()[0]).any() and ragged_compile.stats(model).packed_calls == 1


def test_a_dropped_model_is_freed():
    model = compiled_copy(Encoder())
    model(**batches()[0])
    weight = weakref.ref(model.token.weight)
    del model
    gc.collect()
    assert weight() is None


def test_bad_inputs_raise_and_leave_the_model_usable():
    eager, batch = Encoder(), batches()[0]
    model = compiled_copy(eager)
    with pytest.raises(IndexError, match="out of range"):
        model(batch["input_ids"] + 1000, batch["attention_mask"])
    with pytest.raises(Exception, match=r"size|shape|broadcast"):
        model(batch["input_ids"], batch["attention_mask"][:, :-2])
    run_both(eager, model, [batch])


def broken(*args, **kwargs):
    raise KeyError("planted")


@pytest.mark.parametrize(
    ("module", "name", "where"),
    [
        (pipeline, "simplify", "simplify pass"),
        (pipeline, "pack", "pack pass"),
        (attention_plan, "plan_batch", "packed graph"),
    ],
)
def test_an_internal_failure_runs_padded_unless_strict(module, name, where, monkeypatch):
    monkeypatch.setattr(module, name, broken)
    with pytest.warns(ragged_compile.FallbackWarning, match=f"{where} failed.*planted"):
        check_padded(Encoder(), batches(), "internal-error")
    with pytest.raises(ragged_compile.NotPackedError, match="planted"):
        compiled_copy(Encoder(), strict=True)(**batches()[0])


class Stateful(Encoder):
    def __init__(self):
        super().__init__(layers=1)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, input_ids, attention_mask, scratch):
        x = self.token(input_ids) + self.steps
        self.steps += 1
        x = self.layers[0](x * self.steps + scratch[0], key_mask(attention_mask.bool()))
        scratch[1:] = x[:, 0]
        return x, scratch[2]


def test_writes_to_inputs_and_buffers_happen_once_and_in_order():
    eager, batch = Stateful(), batches()[0]
    model, theirs, ours = compiled_copy(eager, strict=True), torch.ones(4, WIDTH), torch.ones(4, WIDTH)
    for _ in range(2):
        got, want = model(**batch, scratch=ours), eager(**batch, scratch=theirs)
        assert_same((got, ours, model.steps), (want, theirs, eager.steps), real_of(batch))
    assert got[1].data_ptr() == ours[2].data_ptr()
    assert ragged_compile.stats(model).packed_calls == 2


def test_a_written_input_that_overlaps_another_runs_padded():
    class Model(Encoder):
        def forward(self, input_ids, attention_mask, written, read):
            written += 1
            return self.layers[0](self.token(input_ids) * read, key_mask(attention_mask.bool()))

    eager, batch = Model(), batches()[0]
    model, ours, theirs = compiled_copy(eager), torch.ones(2, WIDTH), torch.ones(2, WIDTH)
    with pytest.warns(ragged_compile.FallbackWarning, match="shares memory"):
        assert_same(model(**batch, written=ours, read=ours[0]), eager(**batch, written=theirs, read=theirs[0]))


def test_a_snapshot_of_a_written_buffer_keeps_the_old_value():
    class Model(Encoder):
        def forward(self, input_ids, attention_mask, current, previous):
            x, old = super().forward(input_ids, attention_mask), current.clone()
            current.copy_(x[:, 0].sum(0))
            previous.copy_(old)
            return x

    current, previous = torch.ones(WIDTH), torch.zeros(WIDTH)
    eager, batch, expected = Model(), batches()[0], {"current": current.clone(), "previous": previous.clone()}
    model = compiled_copy(eager, strict=True)
    assert_same(model(**batch, current=current, previous=previous), eager(**batch, **expected), real_of(batch))
    assert_same({"current": current, "previous": previous}, expected)
    assert previous.eq(1).all() and ragged_compile.stats(model).packed_calls == 1


def test_detached_values_stay_detached():
    class Model(Encoder):
        def forward(self, x, attention_mask):
            return self.layers[0](x.detach(), key_mask(attention_mask.bool())), self.token.weight.detach()

    given = [{"x": torch.randn(3, 13, WIDTH, requires_grad=True), "attention_mask": batches()[0]["attention_mask"]}]
    assert not check_packs(Model(), given, strict=True)(**given[0])[1].requires_grad
