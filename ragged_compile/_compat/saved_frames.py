"""Carries a frame that Dynamo has compiled to another process: its bytecode, and its guards.

Each guard is saved with a *fact*, which describes the value that it was made from. Where every fact holds of a live
frame, Dynamo's own builder makes the same guards from that frame's values.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import io
import json
import marshal
import pickle
import sys
import types
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ragged_compile._compat import patches
from ragged_compile._compat.features import SAVING
from ragged_compile._compat.identity import Describer, Unportable, digest, digest_of_code
from ragged_compile._compat.unguarded_reads import Reads, add_guard, recording_reads

with SAVING.needs():
    from torch._dynamo import convert_frame, guards, output_graph, utils
    from torch._dynamo.source import ConstDictKeySource, GlobalSource, NNModuleSource
    from torch._dynamo.types import ConvertFrameReturn, GuardedCode, wrap_guarded_code
    from torch._guards import CompileContext, Guard, GuardsSet, Source, compile_context
    from torch.fx.experimental.symbolic_shapes import _ShapeGuardsHelper

_GRAPH = "__compiled_fn"
_MODEL_CLASSES = "_CAN_RECORD_REGISTRY"
_ASSUMED = "assumed"  # This is the kind of a fact that has no guard.
_ASSUMED_FIXED = (
    type,
    types.FunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.BuiltinFunctionType,
)
_Fact = Callable[..., Any]  # It takes the guarded value, and the guard's own arguments.


def _tensor_fact(x: torch.Tensor, sizes: Sequence[int | None]) -> Any:
    """Returns what a tensor's guard checks. Of a size that was traced as dynamic, it tells only if that is over 1."""
    fixed = [size if wanted is not None else size > 1 for size, wanted in zip(x.shape, sizes, strict=False)]
    return type(x), str((x.dtype, x.device, x.requires_grad, x.ndim, fixed, torch._C._dispatch_keys(x)))


def _model_classes() -> Any:
    """Returns transformers' table of the classes that this process has made. Its length and order mean nothing."""
    return getattr(sys.modules.get("transformers.utils.output_capturing"), _MODEL_CLASSES, {})


def _is_model_class(source: Any) -> bool:
    return isinstance(source, ConstDictKeySource) and source.base.name.endswith(_MODEL_CLASSES)


def _without_other_models(made: Sequence[Guard]) -> list[Guard]:
    """Drops the guards on the entries of that table that the model doesn't use.

    A lookup guards each key that it passes over, but the process that loads the frame may lack those classes.
    """
    names = [guard.name for guard in made if _MODEL_CLASSES in guard.name]
    return [
        guard
        for guard in made
        if not _is_model_class(guard.originating_source) or any(guard.name in x for x in names if x != guard.name)
    ]


def _key_of_model_class(table: Source, name: str) -> Source:
    """Returns the source for a class's key, at the position that it has in this process's table."""
    return ConstDictKeySource(table, [*_model_classes(), name].index(name))


_ON_VALUES = (
    "ID_MATCH", "CLASS_MATCH", "MODULE_MATCH", "FUNCTION_MATCH", "CLOSURE_MATCH", "BUILTIN_MATCH", "NN_MODULE",
    "CONSTANT_MATCH", "CONSTANT_SUBCLASS_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH", "DICT_VERSION",
    "DISPATCH_KEY_SET_MATCH", "FUNCTION_CODE_MATCH", "NATIVE_METHOD_MATCH",
)  # fmt: skip
# These guards hold all that they expect in their own arguments.
_COMPLETE = (
    "DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS", "DUPLICATE_INPUT", "WEAKREF_ALIVE",
    "FAKE_TENSOR_MATCH", "NO_TANGENT_MATCH",
)  # fmt: skip
_ON_KEYS = "DICT_KEYS_MATCH", "ORDERED_DICT_KEYS_MATCH", "ORDERED_DICT_ORDER_MATCH"
_AMBIENT = {
    "SHAPE_ENV", "GLOBAL_STATE", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "DEFAULT_DEVICE", "TORCH_FUNCTION_STATE",
    "DUAL_LEVEL", "FUNCTORCH_STACK_MATCH", "AUTOGRAD_SAVED_TENSORS_HOOKS", "FSDP_TRAINING_STATE", "FX_ANNOTATION",
}  # fmt: skip
_FACTS: dict[str, _Fact] = {
    **dict.fromkeys((*_ON_VALUES, _ASSUMED), lambda value, *given, **named: value),
    **dict.fromkeys(_COMPLETE, lambda value, *given, **named: None),
    "TYPE_MATCH": lambda value: type(value),
    "SEQUENCE_LENGTH": lambda value: (type(value), value is _model_classes() or len(value)),
    **dict.fromkeys(_ON_KEYS, lambda value: (type(value), list(value.keys()))),
    "MAPPING_KEYS_CHECK": lambda value: list(value.keys()),
    "HASATTR": lambda value, attr: hasattr(value, attr),
    "NOT_PRESENT_IN_GENERIC_DICT": lambda value, attr: attr in vars(value),
    "NOT_NONE_MATCH": lambda value, **named: value is None,
    "TENSOR_SUBCLASS_METADATA_MATCH": lambda value: value.__tensor_flatten__()[1],
}


def _ambient(state: Any, device: Any, modes: Sequence[Any], dual_level: int) -> str:
    """Describes torch's global state. It leaves out the thread count, which workers change and no graph depends on."""
    settings = {name: value for name, value in json.loads(state.__getstate__()).items() if name != "num_threads"}
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return repr((settings, device, [type(mode).__qualname__ for mode in modes], dual_level, hooks is None))


def _attribute(source: Any) -> Any:
    return source.base if isinstance(source, NNModuleSource) else source


class _SavedGuard(NamedTuple):
    """One of Dynamo's guards as data, with the fact that held of its value."""

    source: Source
    kind: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sizes: Mapping[str, Any] | None = None  # For a tensor, it holds the sizes and the strides.
    fact: str = ""

    @property
    def tested_source(self) -> Source:
        """The source of the value that is tested. Older torches put a `hasattr`'s attribute in its source too."""
        if self.kind != "HASATTR" or self.kwargs or self.args:
            return self.source
        return _attribute(self.source).base

    def fact_of(self, value: Any, describer: Describer) -> str:
        if self.tested_source is not self.source:
            return describer.describe(hasattr(value, getattr(_attribute(self.source), "member", "__code__")))
        if self.sizes:
            return describer.describe(_tensor_fact(value, self.sizes["size"]))
        return describer.describe(_FACTS[self.kind](value, *self.args, **self.kwargs))

    def rebuilt(self) -> Guard:
        """Returns the guard as Dynamo's builder takes it."""
        create = getattr(guards.GuardBuilder, self.kind)
        if self.args or self.kwargs:
            create = functools.partial(create, *self.args, **self.kwargs)
        return Guard(self.source, create)


def _saved_guard(guard: Guard, output: Any, builder: Any, describer: Describer) -> _SavedGuard:
    source, kind = guard.originating_source, guard.create_fn_name()
    if kind == "EMPTY_NN_MODULE_HOOKS_DICT":  # A setting of Dynamo's would switch this kind off.
        kind = "SEQUENCE_LENGTH"
    saved = _SavedGuard(source, kind, getattr(guard.create_fn, "args", ()), getattr(guard.create_fn, "keywords", {}))
    if kind in _AMBIENT:
        return saved
    if saved.tested_source is not source:
        return saved._replace(fact=saved.fact_of(builder.get(saved.tested_source), describer))
    if kind == "TENSOR_MATCH" and not guards.match_on_id_for_tensor(guard):
        known = output.input_source_to_sizes_strides[source]
        sizes = {name: guards.convert_to_concrete_values(known[name]) for name in ("size", "stride")}
        saved = saved._replace(kwargs={}, sizes=sizes)
    elif kind not in _FACTS:
        raise Unportable(f"Dynamo has a guard of the kind {kind} on {guard.name}")
    return saved._replace(fact=saved.fact_of(builder.get(guard), describer))


@dataclasses.dataclass
class _Guards:
    """All that is recorded of a frame while Dynamo builds its guards."""

    on_call: list[_SavedGuard]  # These guard the call's arguments.
    on_model: list[_SavedGuard]  # These guard everything else.
    ambient: str
    key_order: list[Source]
    shapes: list[str]
    builtins: str  # It names the global that holds the builtins.
    imports: dict[str, str]
    installed: dict[str, Any]  # These are the other globals that Dynamo added.
    packages: set[str]
    reads: Reads


def _guards_of(output: Any, builder: Any, made: Sequence[Guard], assumed: Sequence[Source], reads: Reads) -> _Guards:
    if output.aotautograd_guards or output.functorch_layers:
        raise Unportable("it ran under a transform")
    if getattr(output, "fx_annotation", None):
        raise Unportable("it ran under an annotation of torch.fx's")
    describer, builtins = Describer(), output.name_of_builtins_dict_key_in_fglobals
    of_model = tuple(f"L[{name!r}]" for name in ("self", *builder.f_code.co_freevars))
    on_call, on_model = list[_SavedGuard](), list[_SavedGuard]()
    for guard in _without_other_models(made):
        is_of_call = guard.name.startswith("L[") and not guard.name.startswith(of_model)
        (on_call if is_of_call else on_model).append(_saved_guard(guard, output, builder, describer))
    on_model += [
        _SavedGuard(source, _ASSUMED, (), {}, None, describer.describe(builder.get(source))) for source in assumed
    ]
    return _Guards(
        on_call,
        on_model,
        _ambient(output.global_state_guard, output.current_device, output.torch_function_mode_stack, output.dual_level),
        list(output.guard_on_key_order),
        [text for guard in made if guard.create_fn_name() == "SHAPE_ENV" for text in guard.code_list or ()],
        builtins,
        dict(output.import_sources),
        {name: output.global_scope[name] for name in output.installed_globals if name != builtins},
        describer.packages,
        dict(reads),
    )


@contextlib.contextmanager
def recording_guards() -> Iterator[list[_Guards | Exception]]:
    """Records the guards of each frame that Dynamo compiles in this block. Dynamo's lock must be held.

    The list gets an item for each attempt, so its last is for the attempt that succeeded.
    """
    found: list[_Guards | Exception] = []
    # Dynamo takes these values to be fixed for the life of a process. Each is kept with the trace that read it.
    unguarded: dict[Source, Any] = {}

    def note_value(builder: Any, value: Any) -> None:
        if isinstance(value, _ASSUMED_FIXED):
            unguarded[builder.source] = builder.tx.output

    def record(stock: Callable[..., None], manager: Any, builder: Any, made: list[Guard], *rest: Any) -> None:
        stock(manager, builder, made, *rest)
        roots = {guard.originating_source for guard in made}
        own = [source for source, output in unguarded.items() if output is manager.output_graph]
        try:
            assumed = [source for source in own if source not in roots]
            found.append(_guards_of(manager.output_graph, builder, made, assumed, reads))
        except Exception as error:  # The error matters only if the frame is saved.
            found.append(Unportable(str(error) if isinstance(error, Unportable) else repr(error)))

    with (
        patches.FINISHED_GUARDS.applied(lambda stock: lambda *given: record(stock, *given)),
        patches.UNGUARDED_VALUES.applied(patches.preceded_by(note_value)),
        recording_reads() as reads,
    ):
        yield found


def _code(shell: bytes, constants: tuple[Any, ...]) -> types.CodeType:
    return marshal.loads(shell).replace(co_consts=constants)


def _torch_op(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


class _Pickler(pickle.Pickler):
    """A pickler for Dynamo's sources, code objects and torch's ops.

    It refuses whatever has state of its own, since the loaded frame would hold a copy and miss later changes.
    """

    def __init__(self, file: io.BytesIO, renamed: Mapping[str, str]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._renamed = renamed

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, GlobalSource):
            return GlobalSource, (self._renamed.get(item.global_name, item.global_name),)
        if _is_model_class(item):
            return _key_of_model_class, (item.base, list(_model_classes())[item.index])
        if isinstance(item, Source):  # A source is pickled without its cached name and hash.
            return type(item), tuple(getattr(item, field.name) for field in dataclasses.fields(item) if field.init)
        if isinstance(item, types.ModuleType):
            return importlib.import_module, (item.__name__,)
        if isinstance(item, types.CodeType):
            return _code, (marshal.dumps(item.replace(co_consts=())), item.co_consts)
        if isinstance(item, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return _torch_op, (str(item),)
        if isinstance(item, torch.nn.Module | torch.nn.Parameter | torch._subclasses.FakeTensor):
            raise Unportable(f"the graph holds a {type(item).__name__}")
        return NotImplemented


def dumps(item: Any, renamed: Mapping[str, str]) -> bytes:
    """Pickles a part of a frame, with the globals in `renamed` given their new names. It may raise `Unportable`."""
    file = io.BytesIO()
    try:
        _Pickler(file, renamed).dump(item)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Unportable(str(error)) from error
    return file.getvalue()


class _Body(NamedTuple):
    """The part of a saved frame that is unpickled only once the call's arguments are known to fit."""

    on_model: list[_SavedGuard]
    key_order: list[Source]
    shapes: list[str]
    bytecode: types.CodeType
    builtins: str
    graph_name: str
    reads: Reads


@functools.cache
def _manager_that_can_be_freed() -> Any:
    """Returns a builder of guards that doesn't stay alive as long as the classes and functions that they name.

    Dynamo's own does, and a worker may adopt a frame for each of its tasks.
    """
    is_exiting = sys.is_finalizing  # By then, the globals of this module and of Dynamo's may be gone.

    class Manager(guards.CheckFunctionManager):
        def id_ref(self, obj: object, obj_str: str) -> int:
            with contextlib.suppress(TypeError):  # Some objects, such as True, take no weak reference.
                watcher = weakref.ref(obj, lambda _: None if is_exiting() else self.invalidate(obj_str))
                vars(self).setdefault("watchers", []).append(self._weakrefs.setdefault(id(obj), watcher))
            return id(obj)

    return Manager


class Mismatch(NamedTuple):
    """Why a saved frame doesn't fit a call. `in_model` is true if the arguments fit, so the model has changed."""

    detail: str
    in_model: bool


@dataclasses.dataclass(frozen=True)
class SavedFrame:
    """A compiled frame as bytes.

    Its head and body are pickled apart, so that a frame for another kind of call costs little to pass over.
    """

    code: str  # It is the hash of the code that the frame was compiled from.
    ambient: str
    head: bytes  # It holds the guards on the call's arguments, and the globals.
    body: bytes
    packages: frozenset[str]
    identity: str  # It is a hash of all its facts, which another trace of the same call would share.

    def adopt(
        self, frame: Any, make_graph: Callable[[], Callable[..., Any]], serves: Callable[[], bool]
    ) -> ConvertFrameReturn | Mismatch:
        """Checks each fact on a live frame. If all hold, it rebuilds the guards and returns code for Dynamo's cache."""
        state, device = convert_frame.GlobalStateGuard(), torch.utils._device.CURRENT_DEVICE
        modes, dual_level = torch.overrides._get_current_function_mode_stack(), torch.autograd.forward_ad._current_level
        if self.ambient != _ambient(state, device, modes, dual_level):
            return Mismatch("the gradient mode, autocast or a setting of torch's differs", False)
        on_call, added = pickle.loads(self.head)
        scope, describer, cache = {"L": frame.f_locals, "G": frame.f_globals | added}, Describer(), dict[Any, Any]()
        if detail := _first_difference(on_call, scope, describer, cache):
            return Mismatch(detail, False)
        body: _Body = pickle.loads(self.body)
        scope["G"][body.builtins] = added[body.builtins] = frame.f_builtins
        if detail := _first_difference(body.on_model, scope, describer, cache):
            return Mismatch(detail, True)
        for read, fact in body.reads.items():
            if read.fact() != fact:
                return Mismatch(f"{read} was {fact}, and is {read.fact()}", True)
        frame.f_globals.update(added)
        saved = [*on_call, *body.on_model]
        sizes: Any = {guard.source: guard.sizes for guard in saved if guard.sizes}
        known = output_graph.OutputGraphGuardsState(
            scope["L"], frame.f_globals, modes, set(body.key_order), sizes, dual_level, [], device, state,
            GuardsSet(), [], skip_guards_check=True, name_of_builtins_dict_key_in_fglobals=body.builtins,
        )  # fmt: skip
        known.guards.inner.update(guard.rebuilt() for guard in saved if guard.kind != _ASSUMED)
        texts, compile_id = _ShapeGuardsHelper(body.shapes), convert_frame.get_compile_id({})
        with compile_context(CompileContext(compile_id)), utils.get_metrics_context():
            shapes = guards.ShapeCodeParts(texts, texts, None, True, [])
            output = output_graph.OutputGraphCommon(known)
            manager = _manager_that_can_be_freed()(frame.f_code, output, shape_code_parts=shapes)
        manager.guard_manager.ragged_owner = manager  # Its watchers must last as long as the guards.
        if not manager.guard_manager.check(scope["L"]):
            return Mismatch(str(manager.guard_manager.check_verbose(scope["L"]).verbose_code_parts[:1]), False)
        add_guard(manager.guard_manager, body.reads, serves)
        name = f"{_GRAPH}_{uuid.uuid4().hex}"
        names = tuple(name if n == body.graph_name else n for n in body.bytecode.co_names)
        code = body.bytecode.replace(co_names=names)
        cleanup = utils.CleanupHook.create(frame.f_globals, name, torch.compiler.disable(make_graph()))
        utils.CleanupManager.instance[code] = [cleanup]
        utils.orig_code_map[code] = frame.f_code
        convert_frame.input_codes.add(frame.f_code)  # `torch.compiler.reset` clears only these.
        return wrap_guarded_code(GuardedCode(code, manager.guard_manager, compile_id))


def _first_difference(saved: Sequence[_SavedGuard], scope: Any, describer: Describer, cache: Any) -> str | None:
    """Describes the first guard whose fact doesn't hold in `scope`, or returns None if all do."""
    helpers = guards._get_closure_vars()
    for guard in (guard for guard in saved if guard.fact):
        try:
            fact = guard.fact_of(guard.tested_source.get_value(scope, helpers, cache), describer)
        except Exception as error:
            fact = f"missing ({type(error).__name__})"
        if fact != guard.fact:
            return f"{guard.source.name} was {guard.fact[:200]}, and is {fact[:200]}"
    return None


class CompiledFrame:
    """A frame that Dynamo compiled in this process."""

    def __init__(self, frame: Any, result: ConvertFrameReturn, recorded: _Guards | Exception) -> None:
        assert result.guarded_code
        self._code, self._bytecode, self._guards = frame.f_code, result.guarded_code.code, recorded
        self._graph_name = next((name for name in self._bytecode.co_names if name.startswith(_GRAPH)), "")
        self.graph: Any = frame.f_globals.get(self._graph_name)  # It is what the backend returned.
        private = (name for name in self._bytecode.co_names if name.startswith("__") and not name.endswith("__"))
        self._cached_globals = {name: frame.f_globals[name] for name in private if name in frame.f_globals}

    def saved(self) -> SavedFrame:
        """Returns the frame as bytes. The globals that Dynamo added get names that it won't use again."""
        if isinstance(own := self._guards, Exception):
            raise own
        handled = self._graph_name, own.builtins, *own.imports
        installed = {name: x for name, x in (self._cached_globals | own.installed).items() if name not in handled}
        for value in installed.values():
            if not isinstance(value, types.ModuleType | type | types.FunctionType | types.BuiltinFunctionType):
                raise Unportable(f"its bytecode holds a {type(value).__name__}")
        renamed = {name: f"{name}_{uuid.uuid4().hex}" for name in (*installed, own.builtins)}
        added = {renamed[name]: value for name, value in installed.items()}
        added |= {alias: importlib.import_module(name) for alias, name in own.imports.items()}
        bytecode = self._bytecode.replace(co_names=tuple(renamed.get(name, name) for name in self._bytecode.co_names))
        builtins = renamed[own.builtins]
        body = _Body(own.on_model, own.key_order, own.shapes, bytecode, builtins, self._graph_name, own.reads)
        parts = dumps((own.on_call, added), renamed), dumps(body, renamed)
        facts = sorted(guard.fact for guard in own.on_model), sorted((x.source.name, x.fact) for x in own.on_call)
        identity = digest(facts, own.ambient, sorted(own.shapes), sorted(own.reads.values()))
        return SavedFrame(digest_of_code(self._code), own.ambient, *parts, frozenset(own.packages), identity)
