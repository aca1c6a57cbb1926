"""Reads GPTQ's checkpoints, whose codes are streams of bits along the inputs."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchq._storage.formats import limits
from torchq._storage.formats.codes import Codes, unpacked
from torchq._storage.formats.source import (
    FLOATS,
    Encoded,
    Settings,
    Source,
    block_size_of,
    check_settings,
    reading_layer,
)

# The settings of AutoGPTQ, GPTQModel, Optimum and auto-round that say nothing of the layout, or
# that the reader uses.
KNOWN = """group_size sym static_groups meta method lm_head modules_to_not_convert
    modules_in_block_to_quantize block_name_to_quantize module_name_preceding_first_block
    model_name_or_path model_file_base_name model_seqlen tokenizer dataset batch_size pad_token_id
    cache_block_outputs damp_percent damp_auto_increment true_sequential act_group_aware hyb_act mse
    backend use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length provider
    autoround_version iters lr minmax_lr nsamples n_samples seqlen train_bs amp scale_dtype
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input
    gradient_accumulate_steps low_gpu_mem_usage to_quant_block_names quant_block_list
    enable_alg_ext packing_format model_free regex_config supported_types act_data_type act_sym
    act_group_size act_dynamic static_kv_granularity static_attention_granularity pack_impl
    dynamic extra_config"""
CHOICES: dict[str, Sequence[object]] = {
    "pack_dtype": ["int32"],
    "data_type": ["int", "float", "fp"],
    "act_bits": [16, 32],
    "is_marlin_format": [False],
}
# GPTQModel's version 1 subtracts these from whole words, by the width of the codes. So a zero point
# of 0 borrows from the next. Those for 3 bits are not even ones, and release 7 gave them up.
_SUBTRACTED = {
    2: [0x55555555],
    3: [0x24924924, 0x92492492, 0x49249249],
    4: [0x11111111],
    8: [0x01010101],
}


def read(source: Source, settings: Settings) -> None:
    versions = dict.fromkeys(("checkpoint_format", "format"), ("gptq", "gptq_v2"))
    check_settings(settings, f"{KNOWN} bits desc_act", **CHOICES, **versions)
    rules = rules_of(settings)
    for layer in source.layers_with("qweight"):
        with reading_layer(layer):
            source.matrices[f"{layer}.weight"] = _matrix(source, layer, rules)


def rules_of(settings: Settings) -> list[Settings]:
    """Returns the settings, and then those that some layers have instead. Sizes tell which."""
    stated = (dict(settings.get(name) or {}) for name in ("dynamic", "extra_config"))
    rules = {repr(x): x for each in stated for x in each.values() if isinstance(x, dict)}
    limits.check_count(len(rules), limits.GROUPS, "the number of different rules for layers")
    for rule in rules.values():
        check_settings(rule, f"{KNOWN} bits desc_act", **CHOICES)
    return [settings, *rules.values()]


def _matrix(source: Source, layer: str, rules: list[Settings]) -> Encoded:
    scales = source.take(layer, "scales", FLOATS, None, None)
    groups, rows = scales.shape
    words = source.take(layer, "qweight", [torch.int32], None, rows)
    zeros = source.take(layer, "qzeros", [torch.int32], groups, None)
    stated = [rule["bits"] for rule in rules if rule.get("bits") in range(2, 9)]
    bits = next((b for b in stated if zeros.shape[1] == -(-rows * b // 32)), None)
    if bits is None or len(words) * 32 % bits:
        raise ValueError(f"its sizes don't fit codes of {rules[0].get('bits')!r} bits, from 2 to 8")
    columns, parts = len(words) * 32 // bits, [scales, words, zeros]
    size, order = block_size_of(columns, groups, [rule.get("group_size") for rule in rules]), None
    if f"{layer}.g_idx" in source.tensors:
        parts.append(source.take(layer, "g_idx", [torch.int32, torch.int64], columns))
        order = order_of(parts[-1], size)
    elif groups > 1 and any(r.get("desc_act") for r in rules) and not rules[0].get("static_groups"):
        raise ValueError("desc_act has scattered its groups, but it has no g_idx to say where")

    def decode() -> Codes:
        zero = _zero_points(zeros, bits, rows, rules[0]).T
        # This is how a file looks if it names the wrong version.
        if all(rules[0].get("sym") and rule.get("sym", True) for rule in rules) and (
            len(seen := zero.unique()) == 1 and seen != 1 << bits - 1
        ):
            raise ValueError(
                f"sym puts its zero points at {1 << bits - 1}, but they are {int(seen)}; "
                "checkpoint_format may be wrong"
            )
        codes = Codes.integers(unpacked(words.T, bits, columns), bits, scales.T, size, zero)
        return reordered(codes, order)

    return Encoded(parts, decode)


def _zero_points(words: Tensor, bits: int, rows: int, settings: Settings) -> Tensor:
    """Version 1 stores each less one, and its writers differ in what they make of a 0."""
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    gptqmodel = re.search(r"gptqmodel:(\d{1,4})", str(settings.get("meta")))
    if gptqmodel and bits not in _SUBTRACTED:
        raise ValueError(f"GPTQModel stores {bits} bits in planes, which torchq doesn't read")
    stored, top = unpacked(words, bits, rows), (1 << bits) - 1
    if str(version).lower() == "gptq_v2":
        return stored
    if gptqmodel and (bits != 3 or int(gptqmodel[1]) < 7):
        added = torch.tensor(_SUBTRACTED[bits]).repeat(words.shape[1])[: words.shape[1]]
        return unpacked((words + added).int(), bits, rows)
    if not gptqmodel and (words >> 32 - 2 * bits == -1).any():
        raise ValueError(
            "it has a zero point of 0, over whose neighbours version 1's writer has put ones; "
            "quantize it again as gptq_v2, or with sym"
        )
    if not gptqmodel and (stored == top).any():
        warnings.warn(
            "torchq: this GPTQ file has zero points of 0, which its version can't store; they are "
            "read as 0, as AutoGPTQ reads them",
            stacklevel=1,
        )
    return (stored + 1) & top


def order_of(groups: Tensor, size: int) -> Tensor | None:
    """Returns the order of inputs that puts each group's together, or None if they are."""
    in_order, order = groups.sort(stable=True)
    if not torch.equal(in_order.long(), torch.arange(len(groups)) // size):
        raise ValueError(f"its g_idx does not put {size} inputs in each group")
    return None if torch.equal(in_order, groups) else order


def reordered(codes: Codes, order: Tensor | None) -> Codes:
    if order is None:
        return codes
    return replace(codes, codes=codes.codes.index_select(1, order), order=order)
