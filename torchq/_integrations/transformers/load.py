"""Opens a quantized model, whichever tool made it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from torchq._integrations.transformers.config import TorchQConfig
from torchq._integrations.transformers.foreign_files import found
from torchq._integrations.transformers.quantization_state import keep_record
from torchq._memory import release_freed_memory
from torchq._recipes import Activations
from torchq._storage.atomic import PathLike
from torchq._storage.formats.source import Source

# These arguments of `from_pretrained` say where the files are.
_HUB = (
    "revision",
    "token",
    "cache_dir",
    "local_files_only",
    "force_download",
    "subfolder",
    "proxies",
)


def load(
    name_or_path: PathLike, *, cpu_activations: Activations | None = None, **from_pretrained: Any
) -> Any:
    """Opens a torchq, GPTQ, AWQ, compressed-tensors, bitsandbytes, FP8 or GGUF model.

    Another tool's codes become torchq's layers with the same values, one matrix at a time. The
    result is an ordinary torchq model, of the class that its config names.

    Args:
        name_or_path: A folder, a GGUF file, or a name on the Hub. For a GGUF file there, also pass
            `gguf_file`.
        cpu_activations: How another tool's layers round their input, in place of the format's way.
        **from_pretrained: Passed on to transformers, such as `dtype`, `device_map`, `revision`, or
            attributes of the config.

    Examples:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from torchq.transformers import load
        >>> config = LlamaConfig(vocab_size=99, hidden_size=128, num_hidden_layers=1)
        >>> torchq.quantize_model(LlamaForCausalLM(config), "nf4").save_pretrained("small")
        >>> load("small").model.layers[0].mlp.up_proj.weight.qtype
        'nf4'
    """
    name, options = str(name_or_path), from_pretrained
    hub = {key: options[key] for key in _HUB if key in options}
    config, source = found(name, options.pop("gguf_file", None), hub)
    config.architectures = options.pop("architectures", None) or config.architectures
    if source is None and cpu_activations is None:
        return class_of(config, name).from_pretrained(name, **options)
    if source is None:
        raise ValueError(f"torchq: cpu_activations is for other tools' models, which {name} is not")
    if "quantization_config" in options:
        raise ValueError(f"torchq: {name} is already quantized, so it takes no quantization_config")
    if cpu_activations is not None:
        if getattr(cpu_activations, "static", None):
            raise ValueError("torchq: static activations need calibration, which load doesn't do")
        for key, each in source.matrices.items():
            recipe = replace(each.recipe, cpu_activations=cpu_activations)
            source.matrices[key] = each._replace(recipe=recipe)
    return _converted(name, config, source, hub, options)


def class_of(config: Any, name: str) -> Any:
    wanted = (config.architectures or ["AutoModel"])[0]
    if not hasattr(transformers, wanted):
        raise ValueError(f"torchq: transformers has no class {wanted}, which {name} needs")
    return getattr(transformers, wanted)


def _converted(
    name: str, config: Any, source: Source, hub: dict[str, Any], options: dict[str, Any]
) -> Any:
    wants_report = options.pop("output_loading_info", False)
    config = options.pop("config", config)
    for key in [key for key in options if "dtype" not in key and hasattr(config, key)]:
        setattr(config, key, options.pop(key))
    model_class = class_of(config, name)
    if not hasattr(model_class, "can_generate"):
        raise ValueError(f"torchq: {name} names no class; pass architectures=[NAME]")
    if model_class.can_generate() and "generation_config" not in options:
        options["generation_config"] = _generation_config(name, config, source, hub)
    request = TorchQConfig()
    request._request.arguments["source"] = source
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=source.tensors,
        quantization_config=request,
        output_loading_info=True,
        **options,
    )
    # transformers would go on with random weights. Only a new head has a reason to be missing.
    prefix, is_generating = f"{model.base_model_prefix}.", model_class.can_generate()
    if missing := sorted(
        k for k in report["missing_keys"] if is_generating or k.startswith(prefix)
    ):
        raise ValueError(
            f"torchq: {name} lacks {len(missing)} of its weights, such as {missing[0]!r}"
        )
    model.name_or_path = model.config.name_or_path = source.location
    keep_record(model, {"converted_from": source.method})
    release_freed_memory()
    return (model, report) if wants_report else model


def _generation_config(name: str, config: Any, source: Source, hub: dict[str, Any]) -> Any:
    if source.method != "gguf":
        try:
            return transformers.GenerationConfig.from_pretrained(name, **hub)
        except OSError:
            pass
    return transformers.GenerationConfig.from_model_config(config)


def tokenizer_of(name: str) -> Any:
    """Loads the tokenizer that is beside a model's files, or in its GGUF file."""
    if (path := Path(name)).is_file():
        return transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
    return transformers.AutoTokenizer.from_pretrained(name)
