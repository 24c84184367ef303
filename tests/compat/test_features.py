"""On a torch that we haven't seen, each feature either works or is switched off, and no value changes."""

import contextlib
import json
import re
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from torch._dynamo.variables import base

import ragged_compile
from ragged_compile import _compat
from ragged_compile._compat import (
    HeldFrame,
    autograd,
    features,
    frames,
    graphs,
    patches,
    probes,
    size_arithmetic,
    substitutes,
    tensors,
)
from ragged_compile.core import availability, running
from ragged_compile.frontend.preparation import prepare_torch
from ragged_compile.partial import probe
from tests.support.checks import check_packs, compiled_copy, run_both
from tests.support.models import Encoder, batches

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def features_as_they_were(monkeypatch):
    prepare_torch()
    for feature in features.FEATURES:
        monkeypatch.setattr(feature, "failure", None)
    yield
    availability._warn.cache_clear()


def switched_off():
    return [feature.name for feature in features.FEATURES if not feature.is_on]


def test_every_feature_works_here_and_the_probes_leave_no_trace():
    counters, seed = repr(torch._dynamo.utils.counters), torch.get_rng_state()
    _compat.run_probes()
    _compat.probe_sharding()
    assert switched_off() == []
    assert repr(torch._dynamo.utils.counters) == counters and torch.equal(seed, torch.get_rng_state())


@pytest.mark.parametrize(
    "setting",
    [
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: torch._dynamo.config.patch(error_on_recompile=True, recompile_limit=1, disable=True),
    ],
    ids=["inference", "autocast", "meta", "stance", "config"],
)
def test_the_users_settings_dont_fail_a_probe(setting):
    with setting():
        _compat.run_probes()
    assert switched_off() == []


class NeverPatched:
    """As if torch still had these names, but no longer called them."""

    __init__ = call_function = load_builtin = _wrap = call_method = compile_check_fn = lambda self: None
    check_allowed_side_effect = __init__


def ignoring(patch):
    return lambda patcher: patcher.setitem(vars(patch), "owner", f"{__name__}:NeverPatched")


def replacing(*where):
    return lambda patcher: patcher.setattr(*where)


QUIET_CHANGES = {
    "a store's variable": ("core", "stores", replacing(graphs, "AttributeMutationNew", base.MutationType)),
    "a source's origin": ("core", "stores|attribute", replacing(graphs, "_outlives_the_call", lambda source: False)),
    "vmap's ops": ("core", "vmap", replacing(autograd, "vmap_depth_change", lambda target: 0)),
    "the hooks' guards": ("core", "hook", replacing(graphs, "guard_hooks", lambda graph: drop_hook_guards())),
    "the wrapper's file": ("core", "caller", replacing(frames, "_WRAPPER_FILE", "moved.py")),
    "the version counter": ("core", "version", replacing(tensors, "version_of", lambda tensor: 0)),
    "the compiling flag": ("core", "compile", replacing(torch.compiler, "is_compiling", lambda: False)),
    "a break's message": ("partial", "isn't traced", replacing(graphs, "_UNTRACED_CALL", re.compile("gone"))),
    "reads of the environment": ("saving", "no guard", ignoring(patches.ENVIRONMENT_READS)),
    "reads of a module": ("saving", "no guard", ignoring(patches.MODULE_READS)),
    "reads of a builtin": ("saving", "no guard", ignoring(patches.BUILTIN_READS)),
    "a folded function's mark": ("saving", "folded", replacing(probes._folded, "_dynamo_marked_constant", None)),
    "a logger's methods": ("substitutes", "message", ignoring(patches.LOGS)),
    "a checkpoint's effects": ("substitutes", "checkpoint", ignoring(patches.EFFECTS)),
    "a hook's home": ("substitutes", "backward", replacing(substitutes, "acting_package", lambda *_: "torch")),
    "the wrapping of floats": ("few_recompiles", "float", ignoring(patches.FLOATS)),
    "a guard's source": ("quick_guards", "arguments", replacing(HeldFrame, "is_checked", lambda _, x: x == "L")),
    "a size": ("quick_tracing", "sizes", replacing(size_arithmetic, "_remembering", lambda _: lambda a, b: a)),
}  # fmt: skip


def drop_hook_guards():
    guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
    for guard in [guard for guard in guards if "_hooks" in guard.name]:
        guards.inner.discard(guard)


@pytest.mark.parametrize("change", QUIET_CHANGES)
def test_a_probe_notices_a_change_that_raises_nothing(change, monkeypatch):
    if change == "a hook's home" and torch.__version__ < (2, 12):
        pytest.skip("this torch traces a hook as a custom backward, which another patch leaves to eager")
    name, expectation, make_change = QUIET_CHANGES[change]
    (feature,) = (feature for feature in features.FEATURES if feature.name == name)
    monkeypatch.setattr(probes, "_PROBES", {feature: probes._PROBES[feature]})
    make_change(monkeypatch)
    _compat.run_probes()
    assert switched_off() == [name] and re.search(expectation, str(feature.failure))


@pytest.mark.parametrize("patch", [x for x in patches.PATCHES if not x.may_be_absent], ids=lambda patch: patch.purpose)
def test_a_patch_whose_target_has_gone_switches_its_feature_off(patch, monkeypatch):
    monkeypatch.setattr(probes, "_PROBES", {})
    monkeypatch.setitem(vars(patch), "names", ("renamed",))
    _compat.run_probes()
    assert switched_off() == [patch.feature.name]


@pytest.mark.parametrize(
    "name, change, expectation",
    [
        ("memoryless", lambda kind, like, refusal: like.as_subclass(kind), "C\\+\\+ can't reach"),
        ("give_memory", lambda wrapper, source: None, "data pointer|memory|allocated"),
        ("swap_tensors", lambda first, second: None, "become plain|draft"),
        ("ordinary_dispatch", lambda with_overrides=False: contextlib.nullcontext(), "autograd can be reached"),
    ],
)
def test_the_probe_of_partial_tensors_notices_each_change(name, change, expectation, monkeypatch):
    monkeypatch.setattr(_compat, name, change)
    with pytest.raises((RuntimeError, AttributeError), match=expectation), running.unrecorded():
        probe.probe()


def test_sharding_is_off_if_its_states_are_renamed(monkeypatch):
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    from ragged_compile.integrations.distributed import _can_trace_through_sharding

    monkeypatch.setattr(_fsdp_param, "ShardedState", object)
    with pytest.warns(ragged_compile.FallbackWarning, match="'sharding'"):
        assert not _can_trace_through_sharding.__wrapped__()


def test_a_store_is_noticed_whatever_its_class_is_called(request):
    for kind in base.AttributeMutationExisting, base.ValueMutationExisting:
        request.addfinalizer(lambda kind=kind, name=kind.__name__: setattr(kind, "__name__", name))
        kind.__name__ = "Renamed"
    model = Encoder(head=lambda x, keep: kept.append(x) or x[:, 0])
    kept, batch = [], batches()[0]
    with warnings.catch_warnings(action="ignore"):
        compiled_copy(model)(**batch), model(**batch)
    torch.testing.assert_close(*kept)


@pytest.mark.parametrize("feature", features.FEATURES[1:], ids=lambda feature: feature.name)
def test_with_a_feature_off_it_warns_once_and_still_packs(feature):
    feature.failure = AttributeError("a name has gone")
    with warnings.catch_warnings(record=True, action="always") as caught:
        check_packs(Encoder(layers=1, head=lambda x, keep: x * keep[..., None]), batches())
        run_both(model := Encoder(layers=1), compiled_copy(model), batches())
    (message,) = (str(each.message) for each in caught if each.category is ragged_compile.FallbackWarning)
    assert all(text in message for text in (repr(feature.name), torch.__version__, "a name has gone", "2.11", "2.16"))


@pytest.mark.filterwarnings("ignore:.*feature-off")
def test_with_saving_off_the_model_compiles_in_its_own_process(tmp_path):
    model = Encoder(layers=1)
    ragged_compile.save(check_packs(model, batches()), path := tmp_path / "program")
    features.SAVING.failure = AttributeError("a name has gone")
    compiled = check_packs(model, batches(), background=True)
    with pytest.raises(ragged_compile.UnavailableError, match="'saving'"):
        ragged_compile.save(compiled, tmp_path / "other")
    with pytest.warns(ragged_compile.FallbackWarning, match=r"stale-program.*'saving'"):
        ragged_compile.load(model, path)(**batches()[0])
    assert ragged_compile.stats(model).packed_calls == 1


def test_with_the_core_off_compile_raises():
    model = compiled_copy(Encoder(layers=1))
    features.CORE.failure = features.ProbeError("it misbehaves")
    for attempt in lambda: ragged_compile.compile(Encoder()), lambda: model(**batches()[0]):
        with pytest.raises(ragged_compile.UnavailableError, match=r"'core'.*it misbehaves.*tested on torch 2.11"):
            attempt()


def test_another_threads_compiled_call_runs_while_we_compile():
    model, batch, found = Encoder(layers=1), batches()[0], []
    compiled = check_packs(model, [batch])
    with _compat.compiling():
        thread = threading.Thread(target=lambda: found.append(torch.no_grad()(compiled)(**batch)[:, 0]))
        thread.start()
        thread.join()
    torch.testing.assert_close(found, [model(**batch)[:, 0]])
    assert ragged_compile.stats(compiled).fallbacks == {}


def test_the_tested_versions_are_those_of_the_requirements():
    files = sorted(ROOT.glob("requirements/torch-*.txt"))
    assert tuple(re.search(r"torch==(\d+\.\d+)", file.read_text())[1] for file in files) == features.TESTED_VERSIONS


def test_every_patch_is_in_the_table_and_in_the_manual():
    sources = [*ROOT.glob("ragged_compile/**/*.py"), *ROOT.glob("passes/**/*.py")]
    assert {file.name for file in sources if re.search(r"\bmock\b|setattr\(torch", file.read_text())} == {"patches.py"}
    manual = (ROOT / "docs/architecture.md").read_text()
    assert [patch.purpose for patch in patches.PATCHES if patch.purpose not in manual] == []


def run_python(program):
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.thorough
def test_importing_the_package_patches_nothing():
    changed = run_python("""
import inspect, json, sys, torch, torch._dynamo
from torch._dynamo.variables import TorchInGraphFunctionVariable, builder

def snapshot(modules):
    owners = [*modules, *(x for module in modules for x in list(vars(module).values()) if type(x) is type or type(x).__name__.endswith("Meta"))]
    found = {(id(owner), name): x for owner in owners for name, x in list(vars(owner).items()) if callable(x)}
    tables = builder.VariableBuilder._id_dispatch(), builder.VariableBuilder._type_dispatch(), TorchInGraphFunctionVariable._get_handlers()
    return found, [len(table) for table in tables], torch._C._dispatch_dump("aten::_has_compatible_shallow_copy_type")

modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "torch" and inspect.ismodule(module)]
before, *tables = snapshot(modules)
import ragged_compile
after, *tables_now = snapshot(modules)
print(json.dumps([key[1] for key, x in before.items() if after.get(key) is not x] + ["a table"] * (tables != tables_now)))
""")  # noqa: E501
    assert changed == []


WITHOUT_A_NAME = """
import importlib, json, warnings, torch, torch._dynamo
module = importlib.import_module("{module}")
kept = vars(module).pop("{name}")
import ragged_compile
from ragged_compile import compile
setattr(module, "{name}", kept)  # torch's own code needs it
from tests.support.models import Encoder, batches
model, batch, outcomes = Encoder(layers=1), batches()[0], []
for make in lambda: compile(model.forward, compiler="eager"), lambda: torch.compile(model, backend="ragged"):
    with warnings.catch_warnings(record=True, action="always") as caught, torch.no_grad():
        try:
            torch.testing.assert_close(make()(**batch)[:, 0], model(**batch)[:, 0])
            outcomes.append([str(x.message) for x in caught if x.category is ragged_compile.FallbackWarning])
        except ragged_compile.UnavailableError as error:
            outcomes.append(str(error))
print(json.dumps(outcomes))
"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    "feature, module, name",
    [
        ("core", "torch._dynamo.variables.base", "ValueMutationNew"),
        ("saving", "torch.fx.experimental.symbolic_shapes", "_ShapeGuardsHelper"),
        ("substitutes", "torch.nn.modules.transformer", "_detect_is_causal_mask"),
    ],
)
def test_the_import_survives_a_name_that_has_gone(feature, module, name):
    ours, torchs = run_python(WITHOUT_A_NAME.format(module=module, name=name))
    if feature == "core":
        assert ours == torchs and "'core'" in ours and name in ours
    else:
        assert len(ours) == 1 and repr(feature) in ours[0] and name in ours[0] and torchs == []
