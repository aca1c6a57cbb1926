"""The `quantization_config` that asks `from_pretrained` for torchq."""

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from torchq._integrations.config import METHOD, Config
from torchq.nn._layers import published_as


@register_quantization_config(METHOD)
@published_as("torchq.transformers.TorchQConfig")
class TorchQConfig(Config, QuantizationConfigMixin):
    """A `quantization_config` that has ``from_pretrained`` quantize a model as it loads it.

    A saved config records these choices under "quantized_with", for people to read. Loading goes by
    the weights' file, which describes each layer.

    Args:
        recipe: A preset's name, such as "int8" or "int4", or a `Recipe`.
        calibration: As for `torchq.quantize_model`.
        max_bytes: As for `torchq.quantize_model`.
        example: As for `torchq.quantize_model`.
        skip: As for `torchq.quantize_model`.
        overrides: As for `torchq.quantize_model`.
        journal: As for `torchq.quantize_model`.

    Examples:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from torchq.transformers import TorchQConfig
        >>> config = LlamaConfig(vocab_size=99, hidden_size=128, num_hidden_layers=1)
        >>> LlamaForCausalLM(config).save_pretrained("float")
        >>> wanted = TorchQConfig("nf4")
        >>> model = LlamaForCausalLM.from_pretrained("float", quantization_config=wanted)
        >>> model.model.layers[0].mlp.up_proj.weight.qtype
        'nf4'
    """
