"""Tokens a second of a language model in eager mode, beside torch's own dynamic quantization."""

import argparse
import warnings
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import torchq
from benchmarks.cpu import machine
from benchmarks.model_cases import CASES, JUDGED, windows
from benchmarks.timing import race

PROMPT, STEPS, PEER = 256, 8, "torch.ao"


def decode(model: Any, cache: Any, tokens: Tensor) -> None:
    for token in tokens.split(1, dim=1):
        model(token, cache=cache)
    cache.crop(-STEPS)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["smollm2", "gpt2"], default="smollm2")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=20, help="least time spent on a case")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "(?s).*deprecated")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.threads)

    case = CASES[options.model]
    models = {name: torchq.quantize_model(case.load(), name) for name in ("int8", "int4")}
    models[PEER] = torch.ao.quantization.quantize_dynamic(case.load(), {torch.nn.Linear})
    models["float32"] = case.load()
    prompt, rest = windows(case.name, JUDGED, 1, PROMPT + STEPS)[0].split([PROMPT, STEPS], dim=1)
    tasks = {
        "decode": (STEPS, lambda m: partial(decode, m, m(prompt).cache, rest)),
        "prefill, as generate does": (PROMPT, lambda m: partial(m, prompt, logits_to_keep=1)),
        "prefill, every logit": (PROMPT, lambda m: partial(m, prompt)),
    }
    print(machine(), case.name, sep="\n")
    for task, (tokens, call) in tasks.items():
        times = race({name: call(model) for name, model in models.items()}, options.seconds)
        rates = (f"{n} {tokens / t:.0f} ({times[PEER] / t:.2f}x)" for n, t in times.items())
        print(f"{task:<27}", ", ".join(rates), flush=True)


if __name__ == "__main__":
    main()
