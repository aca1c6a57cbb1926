"""Every private name of torch that torchq uses, each with the reason for it.

torch may change these in any release, so this is the file to check when a new version comes out.
Most are plain aliases, which cost nothing to call and which torch.compile still recognises.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

# The type of `torch.ops.aten.add.Tensor` and its like has no public name.
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.nn import Module

# A hook for loading is wrapped in this, with the module that it will be given.
from torch.nn.modules.module import _WrappedHook as WrappedHook

# Only the class tells a weight norm from another parametrization.
from torch.nn.utils.parametrizations import _WeightNorm as WeightNormParametrization

# torch's notes on extending it name this class, but no public module exports it.
from torch.utils._python_dispatch import TorchDispatchMode

# Nothing public leaves a mode for a while from outside its own handler.
from torch.utils._python_dispatch import _disable_current_modes as outside_dispatch_modes

# These walk nested arguments as torch does, including containers that other libraries register.
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten

# DataLoader's documentation says to extend this table, but it is exported nowhere.
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = [
    "OpOverload",
    "TorchDispatchMode",
    "TreeSpec",
    "WeightNormParametrization",
    "WrappedHook",
    "default_collate_fn_map",
    "outside_dispatch_modes",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

# Tensor subclasses

# This is the only way to make a tensor that has a shape and a dtype but no memory.
make_wrapper_subclass = Tensor._make_wrapper_subclass
# A subclass's __torch_function__ needs this to call torch without being called again.
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
# This identifies a tensor's storage to C++, without making a Python object for it.
storage_address: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
# Comparing data pointers instead would fail for empty tensors and on the meta device.
shares_storage: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]


def view_base(tensor: Tensor) -> Tensor | None:
    """Returns the tensor that autograd takes this one to be a view of, if there is one."""
    return tensor._base


def write_count(tensor: Tensor) -> int:
    """Returns autograd's count of in-place writes, which shows whether a function made one."""
    return tensor._version


# Operators


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    """Yields the arguments that the operator writes to, which only its schema tells."""
    for index, argument in enumerate(op._schema.arguments):
        if argument.is_write:
            yield args[index] if index < len(args) else kwargs.get(argument.name)


def writes_to_an_argument(op: OpOverload) -> bool:
    return op._schema.is_mutable


def declares_a_view(op: OpOverload) -> bool:
    """Returns whether the schema says that a result can share an argument's memory."""
    return any(result.alias_info is not None for result in op._schema.returns)


def arguments_by_name(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Returns all of a call's arguments, in order, with the defaults that only the schema tells."""
    return {
        each.name: args[index] if index < len(args) else kwargs.get(each.name, each.default_value)
        for index, each in enumerate(op._schema.arguments)
    }


def has_slow_cpu_products(dtype: torch.dtype) -> bool:
    """Returns whether this is a 16-bit dtype that oneDNN can't multiply on this CPU."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    has_onednn = torch.backends.mkldnn.is_available()
    return bool(name) and not (
        has_onednn and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    )


def is_composite(op: OpOverload) -> bool:
    """Returns whether the operator has no kernel of its own, and only calls other operators."""
    keys = torch._C.DispatchKey
    has_kernel = op.has_kernel_for_dispatch_key
    return bool(has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(keys.CPU))


# Modes

# The transforms of torch.func wrap tensors, and no public function says whether one is running.
is_in_func_transform = torch._C._are_functorch_transforms_active
# The public test needs a device's name, and finding that takes longer than this whole call.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled


# No public function says whether a mode such as FlopCounterMode is watching the ops.
has_dispatch_mode = torch._C._len_torch_dispatch_stack
# A tensor that is made in the place of a buffer must not be traced as if the model had made it.
DisableTorchFunction = torch._C.DisableTorchFunction


def is_in_forward_ad() -> bool:
    """Returns whether a `dual_level` is open. The public test works on one tensor at a time."""
    return forward_ad._current_level >= 0


def running_eagerly() -> AbstractContextManager[Any]:
    """Suspends `torch.compile`. If its slow import has not happened, nothing is compiled."""
    is_imported = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_imported else nullcontext()


_SCRIPT_FUNCTION: Any = getattr(torch.jit, "ScriptFunction", None)
_call_script: Any = _SCRIPT_FUNCTION and vars(_SCRIPT_FUNCTION)["__call__"]


@contextmanager
def running_scripts_as_python(is_wanted: Callable[[], bool]) -> Iterator[None]:
    """Calls the function that each TorchScript function was made from, which no mode can do."""

    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        source = getattr(script, "_torchdynamo_inline", None) if is_wanted() else None
        return source(*args, **kwargs) if source else _call_script(script, *args, **kwargs)

    if _SCRIPT_FUNCTION:
        _SCRIPT_FUNCTION.__call__ = call
    try:
        yield
    finally:
        if _SCRIPT_FUNCTION:
            _SCRIPT_FUNCTION.__call__ = _call_script


def is_in_backward() -> bool:
    """Returns whether this thread is running a backward pass, which no public function tells."""
    return torch._C._current_graph_task_id() != -1


def call_after_backward(callback: Callable[[], None]) -> None:
    """Runs the callback when the present backward pass ends. No public hook runs at that time."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# torch's own quantized tensors. The public functions can only make one by rounding floats. torch is
# removing these tensors, so each name is None where it is gone.

empty_per_tensor_quantized: Callable[..., Tensor] | None = getattr(
    torch, "_empty_affine_quantized", None
)
empty_per_channel_quantized: Callable[..., Tensor] | None = getattr(
    torch, "_empty_per_channel_affine_quantized", None
)


# DTensor


def cache_sharding_by_all_arguments(op: OpOverload) -> None:
    """Makes DTensor's cache of sharding decisions tell calls apart by their plain arguments too.

    `register_sharding` overlooks strings, so one qtype's result would get another's dtype.
    """
    # DTensor is slow to import, and only torchq.distributed needs it.
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._op_schema import RuntimeSchemaInfo

    propagator = DTensor._op_dispatcher.sharding_propagator
    propagator.op_to_schema_info[op] = RuntimeSchemaInfo(static_argnum=1, needs_pytree=True)


# Modules. torchq's own modules also read their own tables `_parameters`, `_buffers` and `_modules`
# where Module.__getattr__ is too slow, and override `_apply`, `_save_to_state_dict` and
# `_load_from_state_dict`, which are the only places to steer a cast or a state dict.

CHILD_TABLE, FORWARD_HOOK_TABLES = "_modules", ("_forward_pre_hooks", "_forward_hooks")
# These methods run `forward` between its hooks, begin a state dict, and cast or move a module.
CALL_WITH_HOOKS, SAVE_STATE, CONVERT = "_call_impl", "_save_to_state_dict", "_apply"
# This one makes DataParallel's shallow copy.
REPLICATE = "_replicate_for_data_parallel"


def parameter_table(module: Module) -> dict[str, Any]:
    """Returns the module's own parameters, for changing them without running any hook."""
    return module._parameters


def buffer_table(module: Module) -> dict[str, Any]:
    """Returns the module's own buffers, for changing them without running any hook."""
    return module._buffers


def set_buffer_table(module: Module, table: dict[str, Any]) -> None:
    vars(module)["_buffers"] = table


def child_table(module: Module) -> dict[str, Any]:
    """Returns the module's children. `named_children` leaves out a child's second name."""
    return module._modules


def member_tables(module: Module) -> list[Any]:
    """Returns the containers that adding or removing one of the module's members changes."""
    members = [module._parameters, module._buffers, module._modules, unsaved_buffer_names(module)]
    # A weight norm comes with a hook, and transformers adds its own when it first needs them.
    return [*members, *forward_hook_tables(module), load_hook_table(module)]


def load_hook_table(module: Module) -> dict[int, Any]:
    """Returns the hooks that run before a state dict is loaded, which no public function lists."""
    return module._load_state_dict_pre_hooks


def recurrent_parameter_names(layer: Any) -> list[str]:
    """Lists all that a recurrent layer was built with. `all_weights` gives tensors, not names."""
    return [name for direction in layer._all_weights for name in direction]


def watch_recurrent_parameters(layer: Any, names: list[str]) -> None:
    """Chooses the parameters that torch keeps, up to date, in the layer's `_flat_weights`."""
    layer._flat_weights_names = names
    layer._init_flat_weights()


def unsaved_buffer_names(module: Module) -> set[str]:
    """Returns the names of the module's own buffers that a state dict leaves out."""
    return module._non_persistent_buffers_set


def has_forward_hooks(module: Module, *, before: bool = True) -> bool:
    """Returns whether a hook runs after `forward`, or with `before` also ahead of it."""
    return bool(module._forward_hooks or (before and module._forward_pre_hooks))


def forward_hook_tables(module: Module) -> list[dict[int, Any]]:
    """Returns the hooks that run before and after `forward`, which no public function lists."""
    return [module._forward_pre_hooks, module._forward_hooks]


@cache
def tables_that_forward_ignores() -> frozenset[str]:
    """Names a module's attributes for backward passes and state dicts, and its hooks' options."""
    used = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
    return frozenset(vars(Module())) - used


def is_only_owner(tensor: Tensor) -> bool:
    """Returns whether C++ holds neither the tensor nor its memory, which nothing public tells."""
    # Python's object for the memory counts too, and once it is made it may stay.
    storage = tensor.untyped_storage()
    sharers: int = torch._C._storage_Use_Count(storage._cdata)
    return sharers == 2 and tensor._use_count() == 1  # type: ignore[attr-defined]


def has_global_forward_hooks() -> bool:
    """Returns whether a hook runs around the `forward` of every module."""
    hooks = torch.nn.modules.module
    return bool(hooks._global_forward_pre_hooks or hooks._global_forward_hooks)


def copy_state_metadata(source: Any, target: Any) -> None:
    """Gives a state dict another's versions of modules, which loading reads."""
    target._metadata = source._metadata
