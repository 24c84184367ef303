"""Every private torch API that the package uses.

Importing this never fails. Where a name has gone, `features` tells which feature is off, and why.
"""

from ragged_compile._compat import features, patches
from ragged_compile._compat.features import expect

with features.CORE.needs():
    from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
    from torch.fx.experimental.symbolic_shapes import guard_or_false
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_flatten, tree_leaves, tree_leaves_with_path, tree_map_only, tree_unflatten

    from ragged_compile._compat.autograd import (
        AUTOCAST_DEVICES,
        StopRecomputation,
        backward_keeps_its_graph,
        backward_names_its_inputs,
        ends_transform,
        has_saved_tensor_hooks,
        in_backward,
        in_dispatch_mode,
        in_forward_mode,
        in_func_transform,
        in_transform,
        indexing_under_vmap,
        is_being_traced,
        is_fully_sharding,
        keeping_autocast,
        outside_checkpoints,
        saving_nothing,
        starts_transform,
        vmap_depth_change,
    )
    from ragged_compile._compat.cuda import (
        EfficientAttention,
        abandon_capture,
        are_at,
        current_device,
        current_stream_id,
        holding_device_syncs,
        sparing_the_generator,
        spin,
        varlen_flash_attention,
        varlen_flash_backward,
    )
    from ragged_compile._compat.dynamo import (
        Miss,
        between_compiles,
        blame_the_input,
        forget_graphs_of,
        inductors_threads,
        is_skipped,
        keep_address,
        may_vary,
        offer_backend,
        optimizer,
        retrace_breaking_at_values,
        tracing_alone,
        watch_frames,
        watch_recompile_limit,
    )
    from ragged_compile._compat.frames import (
        CALL,
        REPLICATE,
        Caller,
        backend_settings,
        before_module_compile,
        before_torch_compile,
        call_with_hooks,
        children_of,
        compile_context,
        find_caller,
        hook_tables,
        hooks_of,
        line_outside,
        module_being_called,
        original_module,
        passes_through,
        table_of,
        tail_call,
        with_dots,
    )
    from ragged_compile._compat.graphs import (
        LazyGraphModule,
        StoredValues,
        break_message,
        given_to_untraced_code,
        graph_break_of,
        guard_hooks,
        input_source,
        is_bucket_of_ddp,
        is_fake_in,
        is_model_state,
        pass_attribute,
        stores_of,
        trace_pre_dispatch,
        tracing_fake_mode,
        without_code,
    )
    from ragged_compile._compat.held_guards import HeldFrame
    from ragged_compile._compat.homes import is_from
    from ragged_compile._compat.identity import Describer, Unportable, digest_of_code
    from ragged_compile._compat.inductor import (
        cache_folder,
        compiling,
        faking,
        inductor_compile,
        inductor_compile_bare,
        probe_cpu_in_background,
        require_cpp_compiler,
        size_test,
        symbolic_sizes,
        trace_below_transforms,
        trace_symbolically,
        tracing_in,
    )
    from ragged_compile._compat.probes import run_probes
    from ragged_compile._compat.recompiles import note_calling_thread
    from ragged_compile._compat.repeated_ops import RepeatedCalls
    from ragged_compile._compat.saved_frames import CompiledFrame, Mismatch, SavedFrame, dumps
    from ragged_compile._compat.sharding import ShardedUnit, is_fully_sharded, local_shape, probe_sharding, sharded_unit
    from ragged_compile._compat.substitutes import (
        accept_byte_conditions,
        answer_questions,
        helpers_of,
        leave_backwards_to_eager,
        settle_flag,
        substitute,
        substitute_causal_hint,
        substitute_method,
        wrap_functions,
    )
    from ragged_compile._compat.tensors import (
        ALIGNMENT_TEST,
        ENTER_AUTOCAST,
        EXIT_AUTOCAST,
        FUSED_ATTENTION,
        FUSED_ENCODER_LAYER,
        GET_DATA,
        GROUPED_MM,
        INFERENCE_MODE_SWITCHES,
        INT_MM,
        OUT_DTYPE,
        PACKED_PRODUCTS,
        SAFE_SOFTMAX,
        SET_GRAD_ENABLED,
        TO_COPY,
        UNSAFE_VIEW,
        HigherOrderOperator,
        OpOverload,
        aten,
        borrow_memory,
        build_expression,
        cpu_flash_attention,
        evaluate_size,
        expression,
        guards_on,
        inner_tensors,
        is_contiguous,
        is_sized_by_values,
        is_view,
        onednn_linear,
        overloads_of,
        schema,
        size_hint,
        size_source,
        storage_id,
        version_of,
        versions_of,
        without_guards,
        write_as,
    )
    from ragged_compile._compat.tools import (
        is_profiling,
        let_depyf_take_new_keywords,
        log_graph_code,
        native_libraries,
        offer_to_depyf,
        progress,
        quiet_fake_errors,
        wants_graph_code,
    )
    from ragged_compile._compat.triton import TritonLauncher
    from ragged_compile._compat.unguarded_reads import has_patched_tensor_methods, replaced_function
    from ragged_compile._compat.wrappers import (
        as_plain_tensors,
        before_taking_data,
        decomposed,
        give_memory,
        is_dynamo_at_work,
        is_weight,
        memoryless,
        ordinary_dispatch,
        swap_tensors,
        takes_input,
        trace_as_plain_tensor,
        without_dispatch,
        without_subclass_overrides,
    )
