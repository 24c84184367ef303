"""Real checkpoints, called the way that their libraries are."""

import copy
import dataclasses
import gc
import subprocess
import sys
import types
import weakref

import pytest
import torch
from torch import nn

import ragged_compile
from tests.support.checks import assert_same, reading_pad_rows, work_of
from tests.support.models import DECODER, ENCODER, Encoder, batches, stock

st = pytest.importorskip("sentence_transformers")
peft = pytest.importorskip("peft")

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Hi.", "Angela Merkel met a long line of delighted visitors in Berlin, and then went home.", "A dull film."]
ONE_LAYER = {"num_hidden_layers": 1}  # real weights, at a sixth of the time to trace


def compiled_copy(model, **options):
    clone = copy.deepcopy(model)
    assert ragged_compile.compile(clone, compiler="eager", **options) is clone
    return clone


def assert_packed(model, calls):
    stats = ragged_compile.stats(model)
    assert stats.packed_calls == stats.calls == calls and stats.packed_tokens < 0.7 * stats.padded_tokens, stats


def embedder():
    return st.SentenceTransformer(MINILM, config_kwargs=ONE_LAYER)


@pytest.mark.parametrize("side", ["right", "left"])
def test_sentence_transformer_with_every_pooling_mode_and_prompts(side):
    eager = embedder()
    eager.tokenizer.padding_side = side
    model, calls = compiled_copy(eager), 0
    for mode in ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"):
        for prompt, included in ((None, True), ("query: ", True), ("Find the passage: ", False)):
            for each in (eager, model):
                each[1].pooling_mode, each[1].include_prompt = mode, included
            assert_same(*(each.encode(TEXTS, prompt=prompt, convert_to_tensor=True) for each in (model, eager)))
            calls += 1
    assert_packed(model, calls)
    assert ragged_compile.stats(model).graphs == 1


class UnmaskedMean(nn.Module):
    def forward(self, features):
        return {**features, "sentence_embedding": features["token_embeddings"].mean(1)}


class FirstToken(nn.Module):
    def forward(self, features):
        return {**features, "sentence_embedding": features["token_embeddings"][:, 0]}


@pytest.mark.parametrize("added", ["before", "after"])
def test_an_unknown_module_that_reads_pad_rows_gets_their_real_values(added):
    eager = embedder()
    model = copy.deepcopy(eager) if added == "before" else compiled_copy(eager)
    eager[1] = model[1] = UnmaskedMean()
    model = compiled_copy(model) if added == "before" else model
    with reading_pad_rows():
        assert_same(*(each.encode(TEXTS, convert_to_tensor=True) for each in (model, eager)))
    assert ragged_compile.stats(model).fallbacks == {"pad-rows-read": 1}


def test_an_unknown_module_that_reads_real_rows_packs():
    eager = embedder()
    eager[1] = FirstToken()
    model = compiled_copy(eager)
    assert_same(*(each.encode(TEXTS, convert_to_tensor=True) for each in (model, eager)))
    assert_packed(model, 1)


@pytest.mark.thorough
def test_cross_encoder_and_the_tools_take_texts():
    eager, pairs = st.CrossEncoder(RERANKER, config_kwargs=ONE_LAYER), [("Who visited?", text) for text in TEXTS]
    model = compiled_copy(eager)
    assert_same(*(each.predict(pairs, convert_to_tensor=True) for each in (model, eager)))
    assert "1 of 1 attentions packed" in str(ragged_compile.explain(eager, pairs))
    assert ragged_compile.verify(model.predict, pairs).packed
    assert_packed(model, 1)
    ragged_compile.warmup(model, pairs)
    assert ragged_compile.stats(model).graphs == 2  # for one row too
    assert not work_of(lambda: eager.predict(pairs)).runs
    assert not work_of(lambda: ragged_compile.restore(model).predict(pairs)).runs


def test_colbert_queries_keep_their_masked_rows_and_documents_pack():
    eager = st.MultiVectorEncoder(MINILM, config_kwargs=ONE_LAYER)
    eager[0].query_expansion = {"strategy": "fixed", "attend": False, "length": 12}
    model = compiled_copy(eager)
    documents = [each.encode_document(TEXTS) for each in (model, eager)]
    assert ragged_compile.stats(model).packed_calls == 1 and not ragged_compile.stats(model).finished
    with reading_pad_rows():
        queries = [each.encode_query(TEXTS[::2]) for each in (model, eager)]
        assert len(queries[0][0]) == 12 and torch.as_tensor(queries[0][0]).ne(0).any(1).all()
    for pair in (queries, documents):
        assert_same(*([torch.as_tensor(vectors) for vectors in side] for side in pair))


class ColBERT(nn.Module):
    """Shaped like Stanford's, whose methods go round `forward`."""

    def __init__(self):
        super().__init__()
        self.bert = stock("bert", **ENCODER)

    def query(self, input_ids, attention_mask):
        return self.bert(input_ids, attention_mask=attention_mask)[0]


def test_other_colberts_keep_their_masked_rows():
    eager = ColBERT()
    model, query, document = compiled_copy(eager), batches(pad_id=5)[0], batches()[0]
    assert_same(model.query(**query), eager.query(**query))
    assert_same(model.query(**document), eager.query(**document), document["attention_mask"].bool())
    assert (ragged_compile.stats(model).calls, ragged_compile.stats(model).packed_calls) == (2, 2)


def _close(got, want):
    if isinstance(want, dict):
        return got.keys() == want.keys() and all(_close(got[key], want[key]) for key in want)
    if isinstance(want, list):
        return len(got) == len(want) and all(map(_close, got, want))
    return got == want if isinstance(want, str | int | None) else abs(got - want) < 1e-4


@pytest.mark.parametrize(
    "task, name, settings",
    [
        ("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", {}),
        ("token-classification", "dslim/bert-base-NER", {"ignore_labels": []}),
        ("zero-shot-classification", RERANKER, {"candidate_labels": ["films", "politics"]}),
    ],
)
@pytest.mark.thorough
def test_pipelines(task, name, settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(name, **ONE_LAYER)
    pipe = transformers.pipeline(task, name, config=config)
    expected = pipe(TEXTS, batch_size=6, **settings)
    assert ragged_compile.compile(pipe, compiler="eager") is pipe
    assert _close(pipe(TEXTS, batch_size=6, **settings), expected)
    assert_packed(pipe, 1)


def test_feature_extraction_pipeline():
    transformers = pytest.importorskip("transformers")
    pipe = transformers.pipeline(
        "feature-extraction", MINILM, config=transformers.AutoConfig.from_pretrained(MINILM, **ONE_LAYER)
    )
    expected = torch.cat(pipe(TEXTS, batch_size=3, return_tensors=True))
    actual = torch.cat(ragged_compile.compile(pipe, compiler="eager")(TEXTS, batch_size=3, return_tensors=True))
    assert_same(actual, expected, pipe.tokenizer(TEXTS, padding=True, return_tensors="pt")["attention_mask"].bool())
    assert_packed(pipe, 1)


def _lora(task=None, **targets):
    return peft.LoraConfig(r=4, init_lora_weights=False, task_type=task, **targets)


def test_peft_adapters_switched_between_calls():
    transformers = pytest.importorskip("transformers")
    base = transformers.AutoModel.from_pretrained(MINILM, **ONE_LAYER)
    eager = peft.get_peft_model(base, _lora(target_modules=["query", "value"]), "one").eval()
    eager.add_adapter("two", _lora(target_modules=["query", "value"]))
    model, batch, results = compiled_copy(eager.eval()), batches()[0], []
    for name in ("one", "two", "one"):
        eager.set_adapter(name), model.set_adapter(name)
        results.append(model(**batch).pooler_output)
        assert_same(results[-1], eager(**batch).pooler_output)
    with model.disable_adapter(), eager.disable_adapter():
        assert_same(model(**batch).pooler_output, eager(**batch).pooler_output)
    assert not torch.allclose(results[0], results[1], atol=1e-3)
    assert_packed(model, 4)


def test_peft_generate_reaches_the_compiled_model():
    eager = peft.get_peft_model(stock("llama", "AutoModelForCausalLM", **DECODER), _lora("CAUSAL_LM")).eval()
    model, batch = compiled_copy(eager), batches("left")[0]
    assert torch.equal(*(each.generate(**batch, max_new_tokens=1, do_sample=False) for each in (model, eager)))
    assert_packed(model, 1)


@pytest.mark.thorough
def test_a_saved_model_loads_without_this_package(tmp_path):
    model = compiled_copy(embedder())
    torch.save(model.encode(TEXTS, convert_to_tensor=True), tmp_path / "expected.pt")
    model.save(str(tmp_path / "folder"))
    torch.save(model, tmp_path / "whole.pt")
    script = f"""
import sys; sys.modules["ragged_compile"] = None
import torch, sentence_transformers
for model in (sentence_transformers.SentenceTransformer("folder"), torch.load("whole.pt", weights_only=False)):
    torch.testing.assert_close(model.encode({TEXTS!r}, convert_to_tensor=True), torch.load("expected.pt"))
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


@torch.no_grad()
def test_a_wrapper_has_the_model_inside_it_compiled():
    eager, batch = Encoder(), batches()[0]
    wrapper = types.SimpleNamespace(name="embedder", _client=types.SimpleNamespace(model=copy.deepcopy(eager)))
    assert ragged_compile.compile(wrapper, compiler="eager") is wrapper
    torch.testing.assert_close(wrapper._client.model(**batch)[:, 0], eager(**batch)[:, 0], rtol=1e-4, atol=1e-4)
    assert ragged_compile.stats(wrapper).packed_calls == 1
    assert "forward" not in vars(ragged_compile.restore(wrapper)._client.model)


@dataclasses.dataclass(slots=True)
class Slotted:
    model: object


class Settings(dict):
    __getattr__ = dict.__getitem__


def in_a_cycle(model):
    (wrapper := Holder(model=model, items=[])).items.extend([wrapper, wrapper.items])
    return wrapper


def in_pydantics(model):
    base = pytest.importorskip("pydantic").BaseModel
    return Holder(schema=base, client=type("Embedder", (base,), {"__call__": print}, extra="allow")(client=model))


Holder = types.SimpleNamespace
WRAPPERS = {
    "under a loss": lambda model: Holder(loss=torch.nn.CrossEntropyLoss(), inner=Holder(model=model)),
    "under another model": lambda model: Holder(reranker=Encoder(layers=1), inner=Holder(model=model)),
    "in a dict": lambda model: Holder(models={"en": [model]}, texts=["a"] * 100_000),
    "in a slot": Slotted,
    "beside settings": lambda model: Holder(settings=Settings(size=1), inner=Holder(model=model)),
    "in a cycle": in_a_cycle,
    "in pydantic's": in_pydantics,
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrappers_model_is_found_however_it_is_held(name):
    wrapper = ragged_compile.compile(WRAPPERS[name](model := Encoder(layers=1)))
    assert "forward" in vars(model) and "forward" not in vars(getattr(wrapper, "loss", Holder()))
    ragged_compile.restore(wrapper)
    assert "forward" not in vars(model)


def test_a_wrappers_models_share_their_counts_and_nothing_else():
    wrapper, batch = (
        ragged_compile.compile(Holder(a=Encoder(layers=1), b=Encoder(layers=1)), compiler="eager"),
        batches()[0],
    )
    wrapper.b(**batch)
    assert ragged_compile.stats(wrapper).packed_calls == 1
    other = weakref.ref(vars(wrapper).pop("a"))
    gc.collect()
    assert other() is None


def test_an_object_that_we_cant_handle_says_what_to_pass():
    with pytest.raises(TypeError, match="an object that holds one"):
        ragged_compile.compile(types.SimpleNamespace(name="embedder"))
    with pytest.raises(TypeError, match="load the model first"):
        ragged_compile.compile(MINILM)
