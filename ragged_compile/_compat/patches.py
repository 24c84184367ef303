"""Every change that this package makes to torch, in one table. Importing the package makes none of them."""

import contextlib
import dataclasses
import enum
import functools
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from ragged_compile._compat import features
from ragged_compile._compat.features import Feature


class Lifetime(enum.Enum):
    """How long a patch stays in place, and whom it affects."""

    TRACE = "While a frame is traced for us"
    PROCESS = "From the first compile on, for our backend alone"
    PARTIAL = "From the first compile on, for partial tensors alone"
    THREADED = "From the call of a second thread on"
    CAPTURE = "During a CUDA graph capture"
    DEPYF = "Until depyf's block ends"


@dataclasses.dataclass(frozen=True)
class Patch:
    """Some attributes of one of torch's modules or classes that we replace or add to."""

    owner: str  # It is spelled as `pkgutil.resolve_name` takes it.
    names: tuple[str, ...]
    purpose: str
    lifetime: Lifetime
    feature: Feature
    may_be_absent: bool = False  # Some releases or builds lack these names, and so need no patch.

    def stock(self) -> dict[str, Any]:
        """Returns the attributes as they are at present. It raises if one has gone."""
        owner = pkgutil.resolve_name(self.owner)
        return {name: getattr(owner, name) for name in self.names if not self.may_be_absent or hasattr(owner, name)}

    def target(self) -> Any:
        """Returns the only attribute, for a patch that calls it or adds to it."""
        (found,) = self.stock().values()
        return found

    def install(self, wrap: Callable[[Any], Any]) -> None:
        """Replaces each attribute with what `wrap` makes of it."""
        for name, stock in self.stock().items():
            setattr(pkgutil.resolve_name(self.owner), name, wrap(stock))

    @contextlib.contextmanager
    def applied(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        """Replaces the attributes as `install` does, but only until the block ends."""
        with contextlib.ExitStack() as stack:
            for name, stock in self.stock().items():
                stack.enter_context(mock.patch.object(pkgutil.resolve_name(self.owner), name, wrap(stock)))
            yield


def preceded_by(observe: Callable[..., None]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a patch that shows a method's arguments to `observe`, and then calls the method unchanged."""

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            observe(*args, **kwargs)
            return stock(*args, **kwargs)

        return method

    return wrap


PATCHES: list[Patch] = []


def _patch(
    feature: Feature, lifetime: Lifetime, owner: str, names: str, purpose: str, may_be_absent: bool = False
) -> Patch:
    PATCHES.append(Patch(f"torch.{owner}", tuple(names.split()), purpose, lifetime, feature, may_be_absent))
    return PATCHES[-1]


_core = functools.partial(_patch, features.CORE)
_partial = functools.partial(_patch, features.PARTIAL, Lifetime.PARTIAL)
_saving = functools.partial(_patch, features.SAVING, Lifetime.TRACE)
_substitutes = functools.partial(_patch, features.SUBSTITUTES)
_few_recompiles = functools.partial(_patch, features.FEW_RECOMPILES)
_BUILDER = "_dynamo.variables.builder:VariableBuilder"
_TRANSLATOR = "_dynamo.symbolic_convert:InstructionTranslatorBase"

LIMIT_LOG = _core(Lifetime.PROCESS, "_dynamo.convert_frame", "log", "Hears that the recompile limit was hit")
FRAMES = _core(
    Lifetime.PROCESS, "_dynamo.convert_frame:CatchErrorsWrapper", "__call__", "Guards what Dynamo reads with no guard"
)
COMPILING_FLAG = _core(
    Lifetime.TRACE, "compiler", "_is_compiling_flag", "Tells other threads of a trace, on torch 2.11", True
)
DEVICE_SYNCS = _core(
    Lifetime.CAPTURE, "_C", "_cuda_synchronize _accelerator_synchronizeDevice _cuda_emptyCache _accelerator_emptyCache",
    "Holds other threads' waits for the device, which would ruin the capture", True,
)  # fmt: skip
CODE_LOADER = _core(
    Lifetime.DEPYF, "_inductor.codecache:PyCodeCache", "load_by_key_path",
    "Lets depyf's stand-in for it take newer keywords", True,
)  # fmt: skip

TENSOR_TYPES = _partial(_BUILDER, "_type_dispatch_impl", "Lets a partial tensor into a graph")
TAKING_DATA = _partial("_ops:ops.aten", "_has_compatible_shallow_copy_type", "Finishes `y` for `x.data = y`")
EXPORTING = _partial("utils.dlpack", "to_dlpack", "Finishes a partial tensor, whose memory it takes from C++")
CONVERTING = _partial("nn:Module", "_apply", "Finishes outputs before `.to()` moves their weights")
LOADING = _partial("nn:Module", "load_state_dict", "Finishes outputs before their weights are overwritten")

FINISHED_GUARDS = _saving("_dynamo.guards:CheckFunctionManager", "compile_check_fn", "Records a frame's guards")
UNGUARDED_VALUES = _saving(_BUILDER, "_wrap", "Records the classes and functions that get no guard")
ENVIRONMENT_READS = _saving(
    "_dynamo.symbolic_convert:InliningInstructionTranslator", "__init__", "Records reads of environment variables"
)
MODULE_READS = _saving(_TRANSLATOR, "call_function", "Records folded calls, and tests of whether a module has a name")
BUILTIN_READS = _saving(_TRANSLATOR, "load_builtin", "Records the builtins that a global could hide")
ALIASES = _saving(
    "_dynamo.variables.builder", "make_dupe_guard", "Guards that a global is still the model's own object"
)
CLASS_CONSTANTS = _saving(
    "_dynamo.variables:UserDefinedClassVariable", "var_getattr", "Guards a class's constants", may_be_absent=True
)

FUNCTIONS = _substitutes(Lifetime.PROCESS, _BUILDER, "_id_dispatch", "Traces our `ctc_loss` and causal hint")
METHODS = _substitutes(
    Lifetime.PROCESS, _TRANSLATOR, "inline_user_function_return", "Traces our forms of functions that Dynamo inlines"
)
FLAGS = _substitutes(
    Lifetime.PROCESS, "_dynamo.variables:TorchInGraphFunctionVariable", "_get_handlers",
    "Lets a comparison of sizes be attention's `is_causal`, and bytes be the condition of `where`",
)  # fmt: skip
CUSTOM_BACKWARDS = _substitutes(
    Lifetime.PROCESS, "_dynamo.variables.higher_order_ops:AutogradFunctionApplyVariable", "call_function",
    "Leaves a custom backward to eager",
)  # fmt: skip
TENSOR_HOOKS = _substitutes(
    Lifetime.PROCESS, "_dynamo.variables:TensorVariable", "_method_register_hook", "Leaves a tensor hook to eager"
)
PRINTS = _substitutes(
    Lifetime.TRACE, "_dynamo.variables.misc:DebuggingVariable", "call_function", "Traces through prints and warnings"
)
LOGS = _substitutes(
    Lifetime.TRACE, "_dynamo.variables.misc:LoggingLoggerVariable", "call_method", "Traces through log messages"
)
EFFECTS = _substitutes(
    Lifetime.TRACE, "_dynamo.side_effects:SideEffects", "check_allowed_side_effect",
    "Traces through transformers' checkpoints, but through no other with a side effect",
)  # fmt: skip
CHECKPOINTS = _substitutes(
    Lifetime.TRACE, "_dynamo.variables.higher_order_ops:CheckpointHigherOrderVariable", "_call_function",
    "Leaves a reentrant checkpoint to eager where its gradients would differ",
)  # fmt: skip

FLOATS = _few_recompiles(Lifetime.TRACE, _BUILDER, "_wrap", "Keeps a float constant until this model changes it")
LAZY_FLOATS = _few_recompiles(
    Lifetime.TRACE, "_dynamo.variables.lazy:LazyConstantVariable", "supported_types", "Lets a float become a symbol"
)
FIXED_SIZES = _few_recompiles(
    Lifetime.TRACE,
    "_dynamo.variables.tensor:SymNodeVariable",
    "evaluate_expr",
    "Breaks the graph at a loop over a size",
)
CACHE_ORDER = _few_recompiles(
    Lifetime.THREADED, "_C:_dynamo.eval_frame", "_set_lru_cache", "Stops Dynamo from reordering its cache"
)

SIZE_ARITHMETIC = _patch(
    features.QUICK_TRACING, Lifetime.TRACE, "fx.experimental.sym_node:SymNode",
    "add sub mul int_floordiv mod sym_max eq ne lt le gt ge sym_and sym_or", "Remembers arithmetic on sizes",
)  # fmt: skip
FAKE_RESULTS = _patch(
    features.QUICK_TRACING, Lifetime.TRACE, "_dynamo.utils", "run_node", "Remembers the types of repeated ops' results"
)
NEW_SYMBOLS = _patch(
    features.QUICK_TRACING, Lifetime.TRACE, "fx.experimental.symbolic_shapes:ShapeEnv", "create_symbol",
    "Gives the layers of a cache the same symbols for their sizes",
)  # fmt: skip
