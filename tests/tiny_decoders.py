"""Tiny language models of several families, with no part left trivial."""

import copy
import threading
import warnings
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
import transformers as hf

import torchq
from torchq._runtime.compiling import Compiled
from torchq._runtime.fused import FusedForward
from torchq._runtime.lines import MISS
from torchq._runtime.streaming import Planned
from torchq.transformers import fuse_decoder

# transformers has renamed the argument, and the field of the output.
CACHE = (
    "cache" if hasattr(hf.modeling_outputs.BaseModelOutputWithPast, "cache") else "past_key_values"
)
VOCABULARY = 61
CLOSE = 1e-3
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
    "initializer_range": 0.12,
}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
GRANITE = {"residual_multiplier": 0.4, "embedding_multiplier": 3.0, "attention_multiplier": 0.1}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": ("LlamaForCausalLM", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("MistralForCausalLM", {"sliding_window": 20, "head_dim": 24}),
    "qwen2": ("Qwen2ForCausalLM", MIXED | {"use_sliding_window": True}),
    "qwen3": (
        "Qwen3ForCausalLM",
        {"num_attention_heads": 7, "head_dim": 64, "tie_word_embeddings": True},
    ),
    "gemma3": ("Gemma3ForCausalLM", MIXED | {"head_dim": 40, "query_pre_attn_scalar": 50}),
    "phi3": (
        "Phi3ForCausalLM",
        {"num_key_value_heads": 3, "sliding_window": 70, "partial_rotary_factor": 0.75},
    ),
    "granite": ("GraniteForCausalLM", GRANITE),
    "mixtral": ("MixtralForCausalLM", EXPERTS | {"sliding_window": 20}),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        EXPERTS | {"moe_intermediate_size": 40, "mlp_only_layers": [0], "head_dim": 32},
    ),
    "granite_moe": ("GraniteMoeForCausalLM", GRANITE | EXPERTS | {"num_local_experts": 19}),
    "gpt_oss": ("GptOssForCausalLM", MIXED | EXPERTS | {"head_dim": 32, "swiglu_limit": 1.5}),
}
# With floating inputs, nothing amplifies the last bits, so results can be compared closely.
EXACT = replace(torchq.Recipe.of("int8"), cpu_activations=None)


def floating(family="llama", **changes):
    name, options = FAMILIES[family]
    kind = getattr(hf, name)
    model = kind(kind.config_class(**copy.deepcopy(SIZES | options | changes))).eval()
    with torch.no_grad():
        for role, parameter in model.named_parameters():
            if parameter.ndim == 1 or role.endswith("bias"):
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def fused(model, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return fuse_decoder(model, **options)


def pair(family="llama", recipe=EXACT, cache=None, dtype=torch.float32, **changes):
    """Returns a fused model, and a copy of it that is not fused."""
    ordinary = torchq.quantize_model(floating(family, **changes).to(dtype), recipe)
    return fused(copy.deepcopy(ordinary), cache=cache), ordinary


def in_pieces(model, tokens, sizes, mask=None):
    """Feeds the tokens through a cache a piece at a time, and returns all their logits."""
    cache, logits, done = None, [], 0
    for piece in tokens.split(sizes, dim=1):
        done += piece.shape[1]
        seen = None if mask is None else mask[:, :done]
        output = model(piece, attention_mask=seen, **using(cache), use_cache=True)
        cache = cache_of(output)
        logits.append(output.logits)
    return torch.cat(logits, dim=1)


def cache_of(output):
    return getattr(output, CACHE)


def using(cache):
    return {CACHE: cache}


def text(sequences, tokens):
    return torch.randint(2, VOCABULARY, (sequences, tokens))


def error(actual, expected):
    """The greatest error of any token, beside the size of its result."""
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    difference = (actual.float() - expected.float()).norm(dim=-1)
    return (difference / expected.float().norm(dim=-1)).max().item()


PRODUCTS = {"torchq.linear", "torchq._expert_linear"}
IN_PARTS = "in parts"


def left_by(graphs):
    """Names the ops that the graphs leave to torch."""
    return {op for graph in graphs for op, *_ in graph.left}


@contextmanager
def served(expected=True):
    """Asserts how the fused models in the block run, and gives the graphs that served them.

    With True, one graph serves each call, and the engine has its products. With `IN_PARTS`,
    some call runs a model's own code, and graphs serve its blocks. With False, no graph serves.
    """
    graphs, are_whole, inside = [], [], threading.local()
    call, run = FusedForward.__call__, Compiled.__call__
    plan, stream = FusedForward.plan, Compiled.plan

    def watched_call(forward, /, *args, **kwargs):
        if getattr(inside, "is_set", False):
            return call(forward, *args, **kwargs)
        inside.is_set, inside.graph = True, None
        try:
            result = call(forward, *args, **kwargs)
        finally:
            inside.is_set = False
        are_whole.append(inside.graph in forward.graphs)
        return result

    def watched_plan(forward, /, *args, **kwargs):
        inside.is_set = True
        try:
            return plan(forward, *args, **kwargs)
        finally:
            inside.is_set = False

    def watched_stream(graph, *args):
        if isinstance(result := stream(graph, *args), Planned):
            graphs.append(graph)
        return result

    def watched_run(graph, *args):
        if (result := run(graph, *args)) is not MISS:
            inside.graph = graph
            graphs.append(graph)
        return result

    with (
        mock.patch.object(FusedForward, "__call__", watched_call),
        mock.patch.object(FusedForward, "plan", watched_plan),
        mock.patch.object(Compiled, "plan", watched_stream),
        mock.patch.object(Compiled, "__call__", watched_run),
    ):
        yield graphs
    assert are_whole and all(are_whole) == (expected is True)
    assert bool(graphs) == bool(expected)
    assert not left_by(graphs) & PRODUCTS
