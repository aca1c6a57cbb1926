"""Quantizes each architecture of transformers, and gives the share of its weights that is covered.

    python -m benchmarks.models.coverage [model_type ...]

The share counts the bytes of every parameter with more than one row and column. It is taken at the
default config's real sizes, on the meta device, since a tiny config would distort it. A tiny config
is then built for real. If some plain input runs it, the quantized model's result is compared with
that of the float model that has the same decoded weights.
"""

import argparse
import copy
import inspect
import re
import resource
import signal
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import Tensor
from torch.nn import Module
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

import torchq
from torchq._models.float_layers import floating_reasons, own_parameters
from torchq._torch_internals import tree_leaves

TARGET, TOLERANCE = 0.95, 0.02
MOST_PARAMETERS, MOST_SECONDS, MOST_BYTES = 150_000_000, 40, 12 << 30
# With floating inputs, the two models differ only in the order of their sums.
RECIPE = replace(torchq.Recipe.of("int8"), cpu_activations=None)

# Each step shrinks the fields whose names match. Fewer steps are tried if a model won't run.
SHRINKING = [
    (r"(num_hidden|num|n|encoder|decoder|num_decoder|num_encoder)_layers?|depth", 2),
    (r"(num|n)_(local_|routed_)?experts|moe_num_experts", 8),
    (r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff)", 64),
]
# Some default configs leave these unset, though their models need them.
REQUIRED = {"head_dim": 64, "num_key_value_heads": 4, "vocab_size": 32000, "prediction_length": 8}
REQUIRED |= {"n_routed_experts": 64, "n_shared_experts": 1, "num_experts_per_tok": 2}
WIDTHS = r"hidden_size|d_model|n_embd"


@dataclass
class Outcome:
    """`error` is None if no input ran the float model. `failure` is what torchq raised."""

    share: float = 0.0
    reason: str = ""
    error: float | None = None
    failure: str = ""


def architectures() -> dict[str, str]:
    """Returns a class for each model type, with its language model's head where it has one."""
    names: dict[str, Any] = {}
    for table, classes in vars(modeling_auto).items():
        if table.endswith("MAPPING_NAMES") and table.startswith("MODEL"):
            names = dict(classes) | names
    names |= modeling_auto.MODEL_MAPPING_NAMES | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return {
        kind: name if isinstance(name, str) else name[0] for kind, name in sorted(names.items())
    }


def weight_bytes(model: Module) -> dict[Module, int]:
    seen: set[Tensor] = set()
    sizes = {}
    for layer in model.modules():
        weights = [p for p in own_parameters(layer) if max(p.shape or [1]) < p.numel()]
        sizes[layer] = sum(weight.nbytes for weight in weights if weight not in seen)
        seen.update(weights)
    return sizes


def measure_share(model: Module, outcome: Outcome) -> None:
    before = sum(weight_bytes(model).values())
    torchq.quantize_model(model, RECIPE, progress=False)
    reasons, left = floating_reasons(model), Counter[str]()
    for layer, size in weight_bytes(model).items():
        name = type(layer).__name__
        left[reasons[layer] if name in reasons[layer] else f"{name}: {reasons[layer]}"] += size
    outcome.share, outcome.reason = 1 - left.total() / max(before, 1), left.most_common(1)[0][0]


def shrunk(fields: dict[str, Any], steps: int) -> dict[str, Any]:
    """Shrinks the fields of a config and its parts, and any list with an entry for each layer."""
    result = {k: shrunk(v, steps) if isinstance(v, dict) else v for k, v in fields.items()}
    for name, value in fields.items():
        if type(value) is not int:
            continue
        for pattern, most in SHRINKING[:steps]:
            result[name] = (
                min(result[name], most) if re.fullmatch(pattern, str(name)) else result[name]
            )
        if steps > len(SHRINKING) and re.fullmatch(WIDTHS, str(name)):
            heads = next(
                (v for k, v in fields.items() if re.search("(attention_|n_|num_)heads?$", k)), 4
            )
            result[name] = min(value, 8 * heads) if type(heads) is int else value
        if "layer" in str(name) and result[name] < value:
            lists = [k for k, v in fields.items() if isinstance(v, list) and len(v) == value]
            result |= {k: [fields[k][0], fields[k][-1]] for k in lists}
    return result


def inputs_for(model: Any) -> Iterator[dict[str, Tensor]]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", 224)
    image = torch.randn(1, 3, *([size] * 2 if isinstance(size, int) else size or [224] * 2))
    tokens = torch.arange(3, 11)[None]
    frames = getattr(config, "num_frames", None) or 2
    mels = getattr(config, "num_mel_bins", 80)
    for given in (
        {"input_ids": tokens},
        {"pixel_values": image},
        {"input_ids": tokens, "pixel_values": image},
        {"pixel_values": image[:, None].repeat(1, frames, 1, 1, 1)},
        {"input_values": torch.randn(1, 4000)},
        {"input_values": torch.randn(1, 1, 4000)},
        {"input_features": torch.randn(1, mels, 3000)},
        {"input_features": torch.randn(1, 100, mels)},
    ):
        if given.keys() <= accepted.keys():
            yield given
            if "decoder_input_ids" in accepted:
                yield given | {"decoder_input_ids": tokens}


def result_of(model: Module, inputs: dict[str, Tensor]) -> Tensor:
    torch.manual_seed(0)
    leaves = tree_leaves(model(**copy.deepcopy(inputs)))
    return next(x for x in leaves if isinstance(x, Tensor) and x.is_floating_point() and x.ndim)


def runnable(model_class: Any, config: Any) -> tuple[Module, dict[str, Tensor]] | None:
    """Finds the smallest model that some input runs. Each architecture can raise anything."""
    for steps in range(len(SHRINKING) + 1, -1, -1):
        with suppress(Exception):
            small = type(config).from_dict(shrunk(config.to_dict(), steps))
            with torch.device("meta"):
                if model_class(small).num_parameters() > MOST_PARAMETERS:
                    return None
            model = model_class(small).eval()
            for inputs in inputs_for(model):
                with suppress(Exception):
                    if result_of(model, inputs).isfinite().all():
                        return model, inputs
    return None


def completed(fields: dict[str, Any]) -> dict[str, Any]:
    filled = {k: REQUIRED.get(k) if v is None else v for k, v in fields.items()}
    return {k: completed(v) if isinstance(v, dict) else v for k, v in filled.items()}


def full_size(kind: str, class_name: str) -> Any:
    """Builds the model on the meta device, or returns None if its default config won't do."""
    for change in (dict, completed):
        with suppress(Exception):
            model_class, config = getattr(transformers, class_name), CONFIG_MAPPING[kind]()
            if model_class.config_class is type(config.get_text_config()):
                config = config.get_text_config()
            with torch.device("meta"):
                return model_class(type(config).from_dict(change(config.to_dict())))
    return None


def sweep(model: Any) -> Outcome:
    outcome, model_class, config = Outcome(), type(model), copy.deepcopy(model.config)
    try:
        measure_share(model, outcome)
        signal.alarm(MOST_SECONDS)
        if found := runnable(model_class, config):
            small, inputs = found
            signal.alarm(0)
            actual = result_of(torchq.quantize_model(small, RECIPE, progress=False), inputs)
            expected = result_of(torchq.dequantize_model(small), inputs)
            outcome.error = float((actual - expected).norm() / expected.norm().clamp(min=1e-30))
    except Exception as error:
        outcome.failure = repr(error)[:200]
    except _OutOfTime:
        pass
    signal.alarm(0)
    return outcome


class _OutOfTime(BaseException):
    """Passes through the handlers that try one input after another."""


def _give_up(*_: object) -> None:
    raise _OutOfTime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="model_type")
    chosen = parser.parse_args().kinds
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    # Some default configs name a backbone on the hub, which a sweep should not fetch.
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    torch.set_grad_enabled(False)
    signal.signal(signal.SIGALRM, _give_up)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))

    outcomes, unbuilt = [], []
    for kind, class_name in architectures().items():
        if chosen and kind not in chosen:
            continue
        if (model := full_size(kind, class_name)) is None:
            unbuilt.append(kind)
            continue
        outcomes.append(outcome := sweep(model))
        if outcome.share < TARGET:
            print(f"{kind:32} {outcome.share:6.1%}  {outcome.reason}", flush=True)
        if outcome.failure or not (outcome.error or 0) < TOLERANCE:
            print(
                f"{kind:32} FAILED  {outcome.failure or f'error {outcome.error:.3g}'}", flush=True
            )

    covered = sum(outcome.share >= TARGET for outcome in outcomes)
    ran = [o for o in outcomes if o.failure or o.error is not None]
    agreed = sum(not o.failure and (o.error or 0) < TOLERANCE for o in ran)
    print(f"No whole model from the default config: {', '.join(unbuilt) or 'none'}")
    print(
        f"{covered} of {len(outcomes)} architectures have {TARGET:.0%} of their weights quantized"
    )
    print(f"{agreed} of the {len(ran)} that ran agree with the float model on the decoded weights")


if __name__ == "__main__":
    main()
