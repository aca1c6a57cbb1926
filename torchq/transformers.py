"""torchq as a quantization method of transformers. Importing this module registers it.

>>> from torchq.transformers import TorchQConfig
>>> TorchQConfig("int4").to_dict()
{'quant_method': 'torchq'}
"""

import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

try:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.core_model_loading import ConversionOps
    from transformers.quantizers import (
        HfQuantizer,
        register_quantization_config,
        register_quantizer,
    )
    from transformers.utils.quantization_config import QuantizationConfigMixin
except ImportError as error:
    raise ImportError(
        "torchq.transformers needs `python -m pip install 'transformers>=5'`"
    ) from error

from torchq import nn
from torchq._models.batches import Batch, listed
from torchq._models.checkpoint import Checkpoint, opened
from torchq._models.layers import QUANTIZED, become, undoing
from torchq._models.layout import contents, rebuild
from torchq._models.plan import Job, Overrides, Selector, plan, selectors
from torchq._models.pretrained import ANCHOR, Anchor, tell_transformers, watch_saving
from torchq._models.quantizing import check_weight, quantize_job, quantize_model
from torchq._recipes import Recipe

__all__ = ["TorchQConfig"]

_METHOD = "torchq"

watch_saving(PreTrainedModel)


class _Request:
    """Batches and functions, which a config's deep copies must share."""

    def __init__(self, **arguments: Any) -> None:
        self.arguments = arguments

    def __deepcopy__(self, memo: object) -> "_Request":
        return self


@register_quantization_config(_METHOD)
class TorchQConfig(QuantizationConfigMixin):
    """A `quantization_config` for ``from_pretrained``, with :func:`quantize_model`'s arguments.

    A saved config has the method's name alone, because the weights' file describes each layer.
    """

    def __init__(
        self,
        recipe: Recipe | str = "int8",
        *,
        calibration: Iterable[Batch] | None = None,
        skip: Iterable[Selector] | Selector = (),
        overrides: Overrides | None = None,
    ) -> None:
        self.quant_method: Any = _METHOD
        self._request = _Request(
            recipe=Recipe.of(recipe),
            calibration=None if calibration is None else listed(calibration, "calibration"),
            skip=selectors(skip),
            overrides=overrides,
        )

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        arguments = {name: value for name, value in config_dict.items() if name != "quant_method"}
        config = cls(**arguments)
        if not arguments:
            config._request.arguments.clear()
        return (config, kwargs) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


class _QuantizeOnLoad(ConversionOps):
    """Quantizes each weight as it is read, so that the float model never has to fit."""

    def __init__(self, jobs: dict[str, Job]) -> None:
        self.jobs = jobs

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        for name in input_dict.keys() & self.jobs.keys():
            weight = input_dict[name][0] if isinstance(input_dict[name], list) else input_dict[name]
            job = self.jobs.pop(name)
            # Once it has no job, transformers deals with a weight of the wrong shape.
            if weight.shape == job.layer.weight.shape:
                check_weight(job.name, weight)
                quantize_job(job, weight=weight)
                kwargs["missing_keys"].discard(name)
                del input_dict[name]
        return input_dict


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: TorchQConfig

    def __init__(self, quantization_config: TorchQConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._early: dict[str, Job] = {}
        self._sharing: list[Any] = []

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        model.add_module(ANCHOR, Anchor(torch.empty(0, dtype=model.dtype, device="cpu")))
        if self.pre_quantized:
            return self._rebuild(model, kwargs.get("checkpoint_files"))
        request = self.quantization_config._request.arguments
        if not request:
            raise ValueError(
                "torchq: a quantized model's config has no recipe, so it can't quantize another; "
                "pass a new one, such as TorchQConfig('int4')"
            )
        # Attention must stay closed, to take its weights by their names.
        with undoing(model, always=True):
            jobs = plan(model, request["recipe"], request["skip"], request["overrides"])
        # Which weights are really tied is known only once they are loaded.
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        early = {
            f"{job.name}.weight": job
            for job in jobs
            if len(job.layers) == 1 and request["calibration"] is None and not job.recipe._static
        }
        self._early = {name: job for name, job in early.items() if name not in tied}

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._early

    def get_quantize_ops(self) -> ConversionOps:
        return _QuantizeOnLoad(self._early)

    def _rebuild(self, model: Any, files: list[str] | None) -> None:
        if not files:
            raise ValueError("torchq: a quantized model must be loaded from its files")
        prefix = f"{model.base_model_prefix}."

        def find(name: str) -> Module | None:
            """The checkpoint may have been saved with another head, or with none."""
            for candidate in (name, name.removeprefix(prefix), prefix + name):
                with suppress(AttributeError):
                    return model.get_submodule(candidate)  # type: ignore[no-any-return]
            return None

        def place(name: str, weight: Tensor) -> tuple[torch.device, torch.dtype]:
            kept = list(model._keep_in_fp32_modules or ()) * (weight.dtype == torch.float16)
            wide = any(re.search(pattern, name) for pattern in kept)
            return torch.device("meta"), torch.float32 if wide else weight.dtype

        with opened(*files) as checkpoint:

            def fetch(name: str) -> Tensor | None:
                return None if (tensor := checkpoint.get(name)) is None else tensor.to("meta")

            rebuild(model, checkpoint.layout, fetch, find, place)
            ignored = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {
                *ignored,
                *map(re.escape, checkpoint.guards),
            }
            for name, entry in checkpoint.layout.layers.items():
                layer, owner = find(name), find(entry.matrix)
                if layer is not None and owner is None:
                    raise ValueError(
                        f"torchq: {name!r} is stored as {entry.matrix!r}, which "
                        f"{type(model).__name__} lacks; load it with the class that saved it"
                    )
                if layer is not None and layer is not owner and layer not in self._sharing:
                    self._sharing.append(layer)
            self._restore_ties(model, checkpoint)
        for module in model.modules():
            if isinstance(module, nn.MultiheadAttention):
                vars(module)["_is_hf_initialized"] = True
        # Out of sight until loaded, or transformers would take a tied matrix for a missing one.
        for layer in self._sharing:
            vars(layer)["matrix"] = layer._modules.pop("matrix")
        _forget_quantized_ties(model)

    def _restore_ties(self, model: Any, checkpoint: Checkpoint) -> None:
        """Of weights that the file leaves out: a head that it never had, or one tied by hand."""
        names, ties = (
            dict(model.named_parameters(remove_duplicate=False)),
            model.all_tied_weights_keys,
        )
        for target, source in ties.items():
            head, table = (model.get_submodule(n.rpartition(".")[0]) for n in (target, source))
            is_absent = target in names and checkpoint.stored_name(target) is None
            if is_absent and source not in names and isinstance(table, QUANTIZED):
                become(head, table.matrix)
                self._sharing.append(head)
        for alias, name in checkpoint.layout.aliases.items():
            if alias in names and name in names and not {alias, name} & ties.keys():
                ties[alias] = name

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        delattr(model, ANCHOR)
        for layer in self._sharing:
            layer._modules["matrix"] = vars(layer).pop("matrix")
        if self.pre_quantized:
            for module in model.modules():
                if isinstance(module, nn.Matrix):
                    module._leave_file()
        else:
            with warnings.catch_warnings():
                if any(isinstance(module, nn.Matrix) for module in model.modules()):
                    warnings.filterwarnings("ignore", "torchq: quantize_model found no layer")
                quantize_model(model, **self.quantization_config._request.arguments)
        tell_transformers(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> Any:
        tensors, metadata = contents(model, model.state_dict())
        # Where this module was not imported, transformers would go on with random weights. It does
        # stop at a weight of the wrong shape.
        for name, layer in model.named_modules():
            if isinstance(layer, QUANTIZED):
                return tensors | {f"{name}.weight": torch.empty(0, device="cpu")}, metadata
        return tensors, metadata

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """With adapters."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _mark_quantized(model: Any) -> None:
    """As if ``from_pretrained`` had quantized it."""
    if not isinstance(getattr(model.config, "quantization_config", None), TorchQConfig):
        # Other models may have been built from the same config.
        copies: dict[int, Any] = {}
        for module in model.modules():
            if isinstance(vars(module).get("config"), PreTrainedConfig):
                module.config = deepcopy(module.config, copies)
    model.config.quantization_config = TorchQConfig.from_dict({})
    model.config._is_quantized = True
    model.hf_quantizer = _Quantizer(model.config.quantization_config)
    model.is_quantized, model.quantization_method = True, _METHOD
    # The layers are described by their present names, so saving must not rename them.
    model._weight_conversions = []
    _forget_quantized_ties(model)


def _forget_quantized_ties(model: Any) -> None:
    """Those layers share a matrix, and have no parameter that transformers could tie again."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            names = dict(module.named_parameters(remove_duplicate=False))
            pairs = getattr(module, "all_tied_weights_keys", {}).items()
            ties = {a: b for a, b in pairs if a in names and b in names}
            module.all_tied_weights_keys, module._tied_weights_keys = ties, dict(ties)
