"""Tokens a second through `model.generate`, beside llama.cpp on the same weights.

Each run generates greedily from an empty cache. Prefill is the time to the first token, and
decoding is the time from there to the last. Contenders take turns, and each figure is a median.
"""

import argparse
import copy
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import torchq
from benchmarks.llama_cpp_peer import Peer, quantized_files
from benchmarks.model_cases import CASES
from benchmarks.ops.cpu import machine
from benchmarks.token_rates import rates, token_times
from torchq.transformers import fuse_decoder

PEERS = {"int8": ["Q8_0"], "int4": ["Q4_0", "Q4_1"]}
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def load(name: str) -> Any:
    if name == "smollm2":
        return CASES[name].load()
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_1B)).eval()


def report(case: str, found: dict[str, float]) -> None:
    ratios = (f"{n} {found[n] / max(found[p] for p in peers):.2f}x" for n, peers in PEERS.items())
    speeds = (f"{name} {rate:.1f}" for name, rate in found.items())
    print(f"{case:<22}", ", ".join(ratios), "|", ", ".join(speeds), flush=True)


def read_speed() -> float:
    """The best bytes a second of a sum, and of our own int8 product, over more than any cache."""
    floats = torch.ones(1 << 28)
    layer = torchq.nn.Linear.from_float(torch.nn.Linear(4096, 4096, bias=False), "int8")
    layers, row = [copy.deepcopy(layer) for _ in range(64)], torch.ones(1, 4096)
    best = float("inf")
    for read in [floats.sum, lambda: [each(row) for each in layers]] * 8:
        start = time.perf_counter()
        read()
        best = min(best, time.perf_counter() - start)
    return floats.nbytes / best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["smollm2", "llama-1b"], default="smollm2")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompts", type=int, nargs="+", default=[16, 256, 1024])
    parser.add_argument("--cache", choices=["int8"])
    parser.add_argument("--folder", type=Path, help="keeps the GGUF files for the next run")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(options.threads)

    floating = load(options.model)
    models = {
        name: fuse_decoder(
            torchq.quantize_model(copy.deepcopy(floating), name), cache=options.cache
        )
        for name in PEERS
    }
    ours = {name: partial(token_times, model) for name, model in models.items()}
    with tempfile.TemporaryDirectory() as temporary:
        files = quantized_files(floating, options.folder or Path(temporary))
        del floating
        theirs = {name: Peer(path, options.threads).token_times for name, path in files.items()}
    print(machine(), options.model, sep="\n")
    for length in options.prompts:
        prefill, decoding = rates(ours | theirs, length, options.rounds)
        if length >= 256:
            report(f"prefill of {length}", prefill)
        report(f"decoding after {length}", decoding)

    batches = {f"{name} x8": partial(run, batch=8) for name, run in ours.items()}
    _, decoding = rates(ours | batches, 16, options.rounds)
    limit = read_speed()
    for name, model in models.items():
        size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        print(
            f"{name}: a batch of 8 gives {8 * decoding[f'{name} x8'] / decoding[name]:.2f}x; "
            f"decoding reads {size / 1e6:.0f} MB at {size * decoding[name] / limit:.0%} of "
            f"{limit / 1e9:.1f} GB/s"
        )


if __name__ == "__main__":
    main()
