"""Every private name of transformers that this package uses, each with the reason for it.

transformers may change these in any release, so this is the file to check when one comes out. A
quantizer, a batching manager and a server's handlers must also override private methods, which
`quantizer.py`, `fusing/batching/manager.py` and `_serving/handlers.py` do.
"""

import copy
import inspect
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch.nn import Module
from transformers import conversion_mapping, core_model_loading

# The only way to see each weight as it is read. No public module exports it.
from transformers.core_model_loading import ConversionOps
from transformers.modeling_layers import MtpModel
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.utils import output_capturing

__all__ = ["ConversionOps"]

_FLOOR = "5.23"
# This makes `cached_file` return None for a file that is not there.
NONE_IF_MISSING: dict[str, Any] = {"_raise_exceptions_for_missing_entries": False}
_FLOAT_TIES = "_torchq_float_ties"
# The methods that `generate` ends with.
SAMPLING_LOOP, ASSISTED_LOOP, BEAM_LOOP = "_sample", "_assisted_decoding", "_beam_search"
# The method that makes a call's own copy of the settings, before a loop is chosen.
PREPARE_CONFIG = "_prepare_generation_config"


def warn_if_outdated() -> None:
    """An installer checks the version only if it is given the extra, so this does too."""
    if Version(transformers.__version__).release < Version(_FLOOR).release:
        warnings.warn(
            f"torchq: transformers {transformers.__version__} is older than {_FLOOR}, and "
            "torchq may fail or give wrong results with it; please upgrade it",
            stacklevel=2,
        )


def ignore_unexpected_keys(model: Any, patterns: Iterable[str]) -> None:
    """Keeps the tensors that we read ourselves out of the report on loading."""
    known = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*known, *patterns}


def let_quantized_models_load_heads() -> None:
    """Multi-token heads are read from the float checkpoint, but share the model's table and head.

    transformers would miss those layers' codes in the file, and use the names of a quantized one.
    """
    known = MtpModel._keys_to_ignore_on_load_missing or ()
    MtpModel._keys_to_ignore_on_load_missing = [*known, r"^(embed_tokens|shared_head)\."]
    load = vars(MtpModel)["from_pretrained"].__func__

    def from_pretrained(cls: Any, main_model: Any, *args: Any, **kwargs: Any) -> Any:
        if was_quantized(main_model):
            main_model = copy.copy(main_model)
            main_model._weight_conversions = conversion_mapping.get_model_conversion_mapping(
                main_model
            )
        return load(cls, main_model, *args, **kwargs)

    MtpModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[method-assign, assignment]


def is_known_to_be_unused(model: Any, name: str) -> bool:
    """Returns whether the model's checkpoints may have this, as for a block that only drafts."""
    return any(re.search(each, name) for each in model._keys_to_ignore_on_load_unexpected or ())


def dtype_of_layer(model: Any, name: str, dtype: torch.dtype) -> torch.dtype:
    """Returns float32 for a layer that the model keeps wide under float16, as T5 does."""
    patterns = (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    return torch.float32 if any(re.search(pattern, name) for pattern in patterns) else dtype


def keep_on_one_device(model: Any, class_names: Iterable[str]) -> None:
    """Stops a planned `device_map` from parting layers of these classes from their matrices."""
    known = model._no_split_modules
    if known is not None:
        model._no_split_modules = type(known)([*known, *class_names])


def skip_initializing(module: Module) -> None:
    """Stops transformers from filling the module with random values once the files are read."""
    vars(module)["_is_hf_initialized"] = True


def unsaved_keys(model: Any) -> Iterable[str]:
    """Lists what `save_pretrained` drops after the quantizer has described the tensors."""
    return model._keys_to_ignore_on_save or ()


def saves_only_adapters(model: Any) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def record_as_quantized(model: Any) -> None:
    """Sets the flag that attention reads, and stops saving from renaming what we describe."""
    model.config._is_quantized = True
    model._weight_conversions = []


def record_as_floating(model: Any) -> None:
    """Undoes `record_as_quantized`. Saving then uses the usual names of the architecture."""
    vars(model.config).pop("_is_quantized", None)
    vars(model).pop("_weight_conversions", None)


def forget_quantization(config: Any) -> None:
    for each in (config, config.get_text_config()):
        for name in ("quantization_config", "compression_config", "_is_quantized"):
            vars(each).pop(name, None)


def places_of_stored_names(model: Any) -> Callable[[str], tuple[str, tuple[int, ...] | None]]:
    """Returns a function that gives the model's name for a checkpoint's tensor, and its position.

    The position is empty for a whole parameter. It sorts the matrices that go into a stack of
    experts, and is None if transformers does anything else to the tensor.
    """
    changes = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in changes if isinstance(each, core_model_loading.WeightRenaming)]
    converters = [each for each in changes if isinstance(each, core_model_loading.WeightConverter)]
    known = model.state_dict()

    def place_of(name: str) -> tuple[str, tuple[int, ...] | None]:
        target, pattern = core_model_loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, known
        )
        if name in known and target not in known:
            return name, ()
        if pattern is None:
            return target, ()
        converter = next(each for each in converters if pattern in each.source_patterns)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            return target, None
        expert = int(re.findall(r"\.(\d+)\.", name)[-1])
        return target, (expert, converter.source_patterns.index(pattern))

    return place_of


def as_checkpoints_have_them(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Renames and splits some of a float model's tensors, as `save_pretrained` would."""
    return dict(core_model_loading.revert_weight_conversion(model, tensors))


def is_replaced_for(method: str, module: Module) -> bool:
    """Returns whether transformers builds another module here, if it reads this method's files."""
    patch: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__, {})
    return method in patch.get("quantization_methods", ())


def was_quantized(model: Any) -> bool:
    return _FLOAT_TIES in vars(model)


def attention_implementation(config: Any) -> str:
    """Returns the name of the attention function in use, which has a public setter alone."""
    return config._attn_implementation or "eager"


def is_capturing_hook(hook: Any) -> bool:
    """Returns whether this is a hook for hidden states or attention weights.

    transformers leaves these in place, but they act only in a call that asks for such outputs.
    """
    return getattr(hook, "__module__", None) == output_capturing.__name__


def last_hidden_states(model: Any) -> dict[str, Any]:
    """Returns the argument that asks for them. A call that adds its hooks would run unfused."""
    output_capturing.maybe_install_capturing_hooks(model.get_decoder())
    return {"output_hidden_states": -1}


def cache_argument(decoder: Module) -> str:
    """Returns the name of a decoder's cache in its arguments and its output, which has changed."""
    has_new_name = "cache" in inspect.signature(type(decoder).forward).parameters
    return "cache" if has_new_name else "past_key_values"


def prefill(model: Any, prompt: torch.Tensor, config: Any, arguments: dict[str, Any]) -> Any:
    """Reads a prompt as each of `generate`'s loops does."""
    return model._prefill(prompt, config, arguments)


def extended(model: Any, outputs: Any, arguments: dict[str, Any], count: int) -> dict[str, Any]:
    """Returns `generate`'s masks and positions for a text that has `count` more tokens."""
    more = {} if count == 1 else {"num_new_tokens": count}
    kind = model.config.is_encoder_decoder
    update = model._update_model_kwargs_for_generation
    return dict(update(outputs, dict(arguments), is_encoder_decoder=kind, **more))


def extends_by_several(model: Any) -> bool:
    """Returns whether `extended` takes any count. A model's own method may ignore it."""
    update = getattr(model._update_model_kwargs_for_generation, "__func__", None)
    return bool(update is transformers.GenerationMixin._update_model_kwargs_for_generation)


def reorders_its_own_cache(model: Any) -> bool:
    return hasattr(model, "_reorder_cache")


def only_last_logits(model: Any) -> dict[str, Any]:
    return {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}


def special_tokens(config: Any) -> tuple[int | None, list[int]]:
    """Returns the tokens for padding and for an end, as `generate` has settled them."""
    padding, ends = config._pad_token_tensor, config._eos_token_tensor
    return None if padding is None else int(padding), [] if ends is None else ends.tolist()


def drafts_from_tokens(assistant: Any) -> bool:
    """Gemma 4's assistants, which `generate` also knows by name, take hidden states instead."""
    return "Assistant" not in type(assistant).__name__


def record_past(cache: Any, tokens: int) -> None:
    """Lets `crop` take this many tokens back. Older releases can't do so for a recurrent state."""
    takes_count = bool(inspect.signature(cache.activate_past_recording).parameters)
    cache.activate_past_recording(**{"recurrent_states_to_keep": tokens} if takes_count else {})


def is_whole_text(prompt: torch.Tensor, config: Any, arguments: dict[str, Any]) -> bool:
    """Returns whether tokens say all that the model is given, so that another can read them."""
    positions = arguments.get("position_ids")
    return is_text(prompt, config, arguments) and (positions is None or positions.ndim == 2)


def is_text(prompt: torch.Tensor, config: Any, arguments: dict[str, Any]) -> bool:
    """Returns whether the model is given only its tokens, their mask and their positions."""
    mask = arguments.get("attention_mask")
    length = getattr(config, "_mask_length", None) if mask is None else mask.shape[1]
    given = (name for name, x in arguments.items() if isinstance(x, torch.Tensor | dict) and len(x))
    return length == prompt.shape[1] and {*given} <= {"attention_mask", "position_ids"}


def cut_to(length: int, config: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns what `prefill` takes for the start of a prompt that has only masks and positions."""
    if hasattr(config := copy.copy(config), "_mask_length"):
        config._mask_length = length
    return config, {
        name: each[..., :length] if isinstance(each, torch.Tensor) else each
        for name, each in arguments.items()
    }


def update_ties(model: Any) -> None:
    """Leaves the model's lists of tied weights with just those that are float parameters now.

    Quantized layers share a matrix, and have no parameter that transformers could tie again. The
    first lists are kept, for the time when the layers are floating once more.
    """
    present = getattr(model, "all_tied_weights_keys", {})
    if _FLOAT_TIES not in vars(model):
        vars(model)[_FLOAT_TIES] = dict(present)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    ties = {a: b for a, b in present.items() if a in parameters and b in parameters}
    # A model that release 1 pickled has lost its first lists, but its class has them.
    for a, b in (vars(model)[_FLOAT_TIES] or dict(type(model)._tied_weights_keys or {})).items():
        if a in parameters and parameters[a] is parameters.get(b):
            ties[a] = b
    model.all_tied_weights_keys = ties
    # PEFT takes None to mean that the model has no table to look for.
    if ties or model._tied_weights_keys:
        model._tied_weights_keys = dict(ties)
