"""Loads the command's MODEL: a hub name, a model folder, or `file.py:factory`."""

import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ragged_compile.cli import UsageError
from ragged_compile.cli.workload import Batch, Loading, Workload
from ragged_compile.core.remarks import first_line
from ragged_compile.integrations import sentence_transformers
from ragged_compile.integrations.targets import is_a

_FACTORY_FORMS = "(model, inputs), (model, tokenizer), a pipeline or a SentenceTransformer"
_HEADS = ("SequenceClassification", "TokenClassification", "QuestionAnswering")


def _with_tokenizer(model: nn.Module, tokenizer: Any, loading: Loading) -> Workload:
    """Returns a workload that feeds `model` with texts, padded and truncated by `tokenizer`."""
    config: Any = getattr(model, "config", None)
    if getattr(config, "is_encoder_decoder", False):  # The texts are inputs for the encoder alone.
        model = model.get_encoder()  # type: ignore[operator]
    takes = inspect.signature(getattr(model, "forward", model)).parameters
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    prefills = "logits_to_keep" in takes  # A language model is called as `generate` calls it for a prefill.
    limits = loading.max_length, tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 0
    longest = min(limit for limit in limits if limit > 0)

    def tokenize(texts: list[str]) -> Batch:
        side = {"padding_side": "left"} if prefills else {}
        encoded = tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt", **side)
        inputs = {name: ids for name, ids in encoded.items() if name in takes or name != "token_type_ids"}
        return Batch((), inputs | ({"logits_to_keep": 1} if prefills else {}))

    return Workload(model, loading, tokenize)


def _from_pretrained(name: str, loading: Loading) -> Workload:
    """Loads a transformers model and its tokenizer, keeping a task or language-model head that it was saved with."""
    try:
        import transformers
    except ImportError:
        raise UsageError("loading a model by name or folder needs transformers (pip install transformers)") from None
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    remote = {"trust_remote_code": loading.trust_remote_code}  # Without an explicit value, transformers would prompt.
    try:
        config = transformers.AutoConfig.from_pretrained(name, **remote)
        saved_as = (config.architectures or [""])[0]
        head = next((f"For{head}" for head in _HEADS if saved_as.endswith(head)), "")
        head = "ForCausalLM" if saved_as.endswith(("ForCausalLM", "LMHeadModel")) else head
        model = getattr(transformers, f"AutoModel{head}").from_pretrained(name, dtype=loading.dtype, **remote)
        if model.main_input_name != "input_ids":
            raise UsageError(f"{name} takes {model.main_input_name}, not text; give its inputs with file.py:factory")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **remote)
    except UsageError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UsageError(f"{name} comes with code of its own; pass --trust-remote-code to run it") from None
        raise UsageError(f"can't load {name!r} as a hub name or a model folder ({first_line(error)})") from None
    # transformers makes an empty tokenizer when the files are missing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"{name} has no tokenizer files; save the tokenizer there too")
    return _with_tokenizer(model.eval().to(loading.device), tokenizer, loading)


def in_its_library(name: str, workload: Workload) -> Workload | None:
    """Returns a named model inside the class of sentence-transformers that it was made for, if that is installed.

    The model is given the settings that the library would give it.
    """
    model, loading = workload.model, workload.loading
    if not (is_a(model, "transformers", "PreTrainedModel") and importlib.util.find_spec("sentence_transformers")):
        return None
    import transformers

    is_reranker = type(model).__name__.endswith("SequenceClassification")
    try:
        if not (
            is_reranker
            and {"sentence_transformers", "sbert_ce_default_activation_function"} & vars(model.config).keys()
        ):
            transformers.utils.cached_file(name, "modules.json")
    except (OSError, ValueError):
        return None
    kind = getattr(
        importlib.import_module("sentence_transformers"), "CrossEncoder" if is_reranker else "SentenceTransformer"
    )
    whole = kind(name, device=str(loading.device), trust_remote_code=loading.trust_remote_code).to(loading.dtype)
    for holder in list(whole.modules()):
        for attribute, part in holder.named_children():
            if type(part) is type(model):
                vars(model.config).update(vars(part.config))  # The library changes some settings.
                setattr(holder, attribute, model)
                return _of_sentence_transformers(whole, loading)
    return None


def _of_sentence_transformers(made: Any, loading: Loading) -> Workload:
    prepare = getattr(made, "preprocess", None) or made.tokenize
    # A reranker takes (query, text) pairs, so the start of each text serves as its query.
    as_input = (lambda text: (text[:60], text)) if hasattr(made, "predict") else str
    model = made.eval().to(loading.device)
    model.max_seq_length = min(loading.max_length, model.max_seq_length or loading.max_length)

    def as_inputs(texts: list[str]) -> list[Any]:
        return list(map(as_input, texts))

    return Workload(model, loading, lambda texts: Batch((dict(prepare(as_inputs(texts))),), {}), (), as_inputs)


def _call_factory(file: Path, name: str) -> Any:
    """Imports the user's file, and returns what its function `name` returns."""
    if not file.is_file():
        raise UsageError(f"there is no file {file}")
    spec = importlib.util.spec_from_file_location(f"ragged_factory_{file.stem.replace('.', '_')}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.resolve().parent))
    try:
        spec.loader.exec_module(module)
        if not callable(getattr(module, name, None)):
            raise UsageError(f"{file} has no function {name!r}; write MODEL as file.py:function")
        return getattr(module, name)()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{file}:{name} failed ({first_line(error)})") from error


def _batch(inputs: Any) -> Batch:
    if isinstance(inputs, Mapping):
        return Batch((), dict(inputs))
    return Batch(inputs if isinstance(inputs, tuple) else (inputs,), {})


def _from_factory(file: Path, name: str, loading: Loading) -> Workload:
    made = _call_factory(file, name)
    if is_a(made, "transformers", "Pipeline"):
        if made.tokenizer is None:
            raise UsageError(f"the pipeline of {file}:{name} takes no text; return (model, inputs) instead")
        made = made.model, made.tokenizer
    if sentence_transformers.is_model(made):
        return _of_sentence_transformers(made, loading)
    if not (isinstance(made, tuple) and len(made) == 2 and callable(made[0])):
        raise UsageError(f"{file}:{name} returned a {type(made).__name__}; it must return {_FACTORY_FORMS}")
    model, inputs = made
    if isinstance(model, nn.Module):
        model.eval().to(loading.device)
    if is_a(inputs, "transformers", "PreTrainedTokenizerBase"):
        return _with_tokenizer(model, inputs, loading)
    if not (batches := inputs if isinstance(inputs, list) else [inputs]):
        raise UsageError(f"{file}:{name} returned an empty list of batches")
    return Workload(model, loading, given=[_batch(each) for each in batches])


def load(name: str, loading: Loading) -> Workload:
    file, _, factory = name.rpartition(":")
    if file.endswith(".py") or name.endswith(".py"):
        return _from_factory(*((Path(file), factory) if file.endswith(".py") else (Path(name), "")), loading)
    if name.startswith((".", "/", "~")) and not os.path.isdir(os.path.expanduser(name)):
        raise UsageError(f"there is no folder {name}")
    return _from_pretrained(os.path.expanduser(name), loading)
