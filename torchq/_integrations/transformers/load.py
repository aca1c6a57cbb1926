"""Opens a quantized model, whichever tool made it."""

import copy
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from torchq._integrations.transformers.config import TorchQConfig
from torchq._integrations.transformers.foreign_files import (
    found,
    gguf_module,
    refuse_codes,
    tensors_in,
    weight_files,
)
from torchq._integrations.transformers.quantization_state import keep_record
from torchq._memory import release_freed_memory
from torchq._recipes import Activations
from torchq._storage.atomic import PathLike
from torchq._storage.formats import limits
from torchq._storage.formats.source import Source
from torchq._text import printable_lines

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
# Older versions of transformers saved these constants.
_OLD_BUFFER = re.compile(
    r"\.(inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask|att(n|ention)\.bias"
    r"|num_batches_tracked)$"
)
# Published models often lack these, which only pretraining uses.
_PRETRAINING = re.compile(r"pooler\.|masked_spec_embed$|mask_token$")
# Models like DeepSeek's end with a block that only drafts tokens, which has this norm.
_DRAFTING = re.compile(r"(.*\.\d+\.)enorm\.weight")


def load(
    name_or_path: PathLike, *, cpu_activations: Activations | None = None, **from_pretrained: Any
) -> Any:
    """Opens a torchq, GPTQ, AWQ, compressed-tensors, bitsandbytes, FP8, MXFP4 or GGUF model.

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
    with _printable_errors():
        return _loaded(str(name_or_path), cpu_activations, from_pretrained)


@contextmanager
def _printable_errors() -> Iterator[None]:
    """Other libraries quote a file's text as it is, and it must not steer the terminal."""
    try:
        yield
    except Exception as error:
        if "".join(traceback.format_exception(error)).replace("\n", "").isprintable():
            raise
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(printable_lines(str(error))) from None


def _loaded(name: str, cpu_activations: Activations | None, options: dict[str, Any]) -> Any:
    hub = {key: options[key] for key in _HUB if key in options}
    config, source = found(name, options.pop("gguf_file", None), hub)
    stated, wants_report = config.architectures, options.pop("output_loading_info", False)
    config.architectures = options.pop("architectures", None) or stated
    is_quantized = bool(source or getattr(config, "quantization_config", None))
    if source is not None:
        _use_activations(source, cpu_activations)
        model, report = _converted(name, config, source, hub, options)
    elif cpu_activations is not None:
        raise ValueError(f"torchq: cpu_activations is for other tools' models, which {name} is not")
    else:
        paths = [] if options.get("variant") else weight_files(name, hub)
        kind = class_of(config, name)
        if paths:
            # The class may be that of a part, such as CLIP's text encoder.
            own = getattr(kind, "config_class", None) or type(config)
            sizes = config if isinstance(config, own) else own.from_pretrained(name, **hub)
            _check_size(kind, sizes, list(tensors_in(paths).values()), [])
        if not is_quantized:
            refuse_codes(paths)
        model, report = kind.from_pretrained(name, output_loading_info=True, **options)
    is_exact = is_quantized and stated == [type(model).__name__]
    is_cut = source is None and any(
        key.endswith(("layers", "layer")) or key == "config" for key in options
    )
    if hasattr(model.config, "pooling") and "pooler.dense.weight" in report["missing_keys"]:
        # An embedder from a GGUF file has none, and random weights would give plausible results.
        model.pooler = None
    _check_report(name, model, report, is_exact=is_exact, is_cut=is_cut)
    return (model, report) if wants_report else model


def class_of(config: Any, name: str) -> Any:
    # timm's configs name no class, and their base model would lose the classifier.
    classifies = config.model_type == "timm_wrapper" and config.num_labels
    default = "AutoModelForImageClassification" if classifies else "AutoModel"
    wanted = (config.architectures or [default])[0]
    if not hasattr(kind := getattr(transformers, str(wanted), None), "from_pretrained"):
        raise ValueError(f"torchq: transformers has no class {wanted!r:.200}, which {name} needs")
    return kind


def _check_size(kind: Any, config: Any, tensors: list[Tensor], codes: list[Tensor]) -> None:
    build = partial(getattr(kind, "from_config", kind), copy.deepcopy(config))
    limits.check_fits(build, tensors, codes)


def _check_report(
    name: str, model: Any, report: dict[str, Any], *, is_exact: bool, is_cut: bool
) -> None:
    """Refuses the tensors that transformers would leave out, or fill with random values.

    Args:
        is_exact: Whether the files are this very class's. If not, the heads may differ.
        is_cut: Whether the caller has chosen the number of blocks, which may leave some out.
    """
    prefix, is_whole = (
        f"{model.base_model_prefix}.",
        model.can_generate() or model.base_model is model,
    )
    if missing := sorted(
        key
        for key in report["missing_keys"]
        if is_exact or ((is_whole or key.startswith(prefix)) and not _PRETRAINING.search(key))
        if not (key.startswith("pooler.") and hasattr(model.config, "pooling"))
    ):
        raise ValueError(
            f"torchq: {name} lacks {len(missing)} of its weights, such as {missing[0]!r}"
        )
    blocks = tuple(
        f"{path.removeprefix(prefix)}."
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList)
    )
    spare = () if is_cut else report["unexpected_keys"]
    drafting = tuple(block[1] for key in spare if (block := _DRAFTING.match(key)))
    if unused := sorted(
        key
        for key in spare
        if (is_exact or key.removeprefix(prefix).startswith(blocks))
        and not (_OLD_BUFFER.search(key) or key.startswith(drafting))
    ):
        raise ValueError(
            f"torchq: {name} has {len(unused)} tensors that a {type(model).__name__} has no use "
            f"for, such as {unused[0]!r}, and its results may be wrong without them"
        )


def _use_activations(source: Source, cpu_activations: Activations | None) -> None:
    if getattr(cpu_activations, "static", None):
        raise ValueError("torchq: static activations need calibration, which load doesn't do")
    for key, each in source.matrices.items() if cpu_activations else ():
        recipe = replace(each.recipe, cpu_activations=cpu_activations)
        source.matrices[key] = each._replace(recipe=recipe)


def _converted(
    name: str, config: Any, source: Source, hub: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    if "quantization_config" in options:
        raise ValueError(f"torchq: {name} is already quantized, so it takes no quantization_config")
    codes = [part for matrix in source.matrices.values() for part in matrix.parts]
    _check_size(class_of(config, name), config, list(source.tensors.values()), codes)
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
    model.name_or_path = model.config.name_or_path = source.location
    keep_record(model, {"converted_from": source.method})
    release_freed_memory()
    return model, report


def _generation_config(name: str, config: Any, source: Source, hub: dict[str, Any]) -> Any:
    if source.method != "gguf":
        try:
            return transformers.GenerationConfig.from_pretrained(name, **hub)
        except OSError:
            pass
    generation = transformers.GenerationConfig.from_model_config(config)
    generation.update(**source.sampling)
    return generation


def tokenizer_of(name: str) -> Any:
    """Loads the tokenizer that is beside a model's files, or in its GGUF file."""
    if (path := Path(name)).is_file():
        return gguf_module("tokenizer").read(path)
    return transformers.AutoTokenizer.from_pretrained(name)
