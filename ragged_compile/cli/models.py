"""Turns the command's MODEL and texts into a callable and its batches."""

import copy
import dataclasses
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import ragged_compile
from ragged_compile import _compat
from ragged_compile._entry import uncompiled
from ragged_compile.cli import UsageError
from ragged_compile.integrations import sentence_transformers
from ragged_compile.integrations.targets import is_a

_FACTORY_FORMS = "(model, inputs), (model, tokenizer), a pipeline or a SentenceTransformer"
_HEADS = ("SequenceClassification", "TokenClassification", "QuestionAnswering")


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Loading:
    device: torch.device
    dtype: torch.dtype
    max_length: int
    trust_remote_code: bool


@dataclasses.dataclass(frozen=True)
class Workload:
    model: Any
    loading: Loading
    tokenize: Callable[[list[str]], Batch] | None = None
    given: Sequence[Batch] = ()  # by a factory, in place of texts

    def batches(self, texts: list[str], size: int) -> list[Batch]:
        tokenize = self.tokenize
        made = [tokenize(texts[at : at + size]) for at in range(0, len(texts), size)] if tokenize else self.given
        return [_compat.tree_map_only(Tensor, lambda x: x.to(self.loading.device), batch) for batch in made]

    def by_length(self, texts: list[str]) -> list[str]:
        tokenize = self.tokenize
        assert tokenize
        return sorted(
            texts, key=lambda x: sum(t.numel() for t in _compat.tree_leaves(tokenize([x])) if isinstance(t, Tensor))
        )


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def _with_tokenizer(model: nn.Module, tokenizer: Any, loading: Loading) -> Workload:
    config: Any = getattr(model, "config", None)
    if getattr(config, "is_encoder_decoder", False):  # the texts feed the encoder
        model = model.get_encoder()  # type: ignore[operator]
    takes = inspect.signature(model.forward).parameters
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    prefills = "logits_to_keep" in takes  # as `generate` would call it
    limits = loading.max_length, tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 0
    longest = min(limit for limit in limits if limit > 0)

    def tokenize(texts: list[str]) -> Batch:
        side = {"padding_side": "left"} if prefills else {}
        encoded = tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt", **side)
        inputs = {name: ids for name, ids in encoded.items() if name in takes or name != "token_type_ids"}
        return Batch((), inputs | ({"logits_to_keep": 1} if prefills else {}))

    return Workload(model, loading, tokenize)


def _from_pretrained(name: str, loading: Loading) -> Workload:
    try:
        import transformers
    except ImportError:
        raise UsageError("loading a model by name or folder needs transformers (pip install transformers)") from None
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    remote = {"trust_remote_code": loading.trust_remote_code}  # said outright, or transformers would ask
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
        raise UsageError(f"can't load {name!r} as a hub name or a model folder ({_first_line(error)})") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one when its files are missing
        raise UsageError(f"{name} has no tokenizer files; save the tokenizer there too")
    return _with_tokenizer(model.eval().to(loading.device), tokenizer, loading)


def _call_factory(file: Path, name: str) -> Any:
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
        raise UsageError(f"{file}:{name} failed ({_first_line(error)})") from error


def _batch(inputs: Any) -> Batch:
    if isinstance(inputs, Mapping):
        return Batch((), dict(inputs))
    return Batch(inputs if isinstance(inputs, tuple) else (inputs,), {})


def _from_factory(file: Path, name: str, loading: Loading) -> Workload:
    made = _call_factory(file, name)
    if is_a(made, "transformers", "Pipeline"):
        made = made.model, made.tokenizer
    if sentence_transformers.is_model(made):
        prepare = getattr(made, "preprocess", None) or made.tokenize
        as_input = (lambda text: (text[:60], text)) if hasattr(made, "predict") else str  # a reranker takes pairs
        model = made.eval().to(loading.device)
        model.max_seq_length = min(loading.max_length, model.max_seq_length or loading.max_length)
        return Workload(model, loading, lambda texts: Batch((dict(prepare([as_input(x) for x in texts])),), {}))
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
    if name.startswith((".", "/", "~")) and not Path(name).expanduser().is_dir():
        raise UsageError(f"there is no folder {name}")
    return _from_pretrained(str(Path(name).expanduser()) if name.startswith("~") else name, loading)


def working_batches(workload: Workload, texts: list[str], size: int) -> list[Batch]:
    """A model that fails on its own inputs is the user's to mend. Of texts, the widest batch tells."""
    try:
        batches = workload.batches(texts, size)
    except Exception as error:
        raise UsageError(f"the texts can't be tokenised into a padded batch ({_first_line(error)})") from error
    model = uncompiled_twin(workload.model)
    for batch in [max(batches, key=_width)] if workload.tokenize else batches:
        try:
            args, kwargs = _compat.tree_map_only(Tensor, Tensor.clone, tuple(batch))
            model(*args, **kwargs)
        except Exception as error:
            raise UsageError(f"the model fails on these inputs even uncompiled ({_first_line(error)})") from error
    return batches


def _width(batch: Batch) -> int:
    return max((x.shape[-1] for x in _compat.tree_leaves(batch) if isinstance(x, Tensor) and x.ndim > 1), default=0)


def uncompiled_twin(model: Any) -> Any:
    """An uncompiled copy that shares the weights. A factory's model may be compiled already."""
    model = _compat.original_module(model)
    if not isinstance(model, nn.Module):
        return uncompiled(model)
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    return ragged_compile.restore(copy.deepcopy(model, shared))
