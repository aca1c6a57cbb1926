"""SmolLM2-1.7B's speed with rotated weights, over `int4`'s and over peers with the same error.

It takes the folder of `benchmarks.calibration.sizes`, whose model of 860 MB has Q4_K_M's error.
Each `--peer` is the path of a `llama-bench`, with any arguments of its own.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import torchq
from benchmarks.calibration.sizes import CASE, checkpoint_of
from benchmarks.integrations.generation import compare, decoding, in_turns, prefill, ratio
from benchmarks.kept_files import kept
from benchmarks.llama_cpp_peer import bench
from benchmarks.ops.cpu import machine
from torchq.transformers import fuse_decoder


def opened(path: Path) -> Any:
    return fuse_decoder(torchq.load(CASE.load(torch.bfloat16), path))


def write(recipe: str, path: Path) -> None:
    torchq.save(torchq.quantize_model(CASE.load(torch.bfloat16), recipe, progress=False), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", action="append", default=[], metavar="COMMAND")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    folder, threads = options.folder, torch.get_num_threads()
    print(machine())
    models = {
        recipe: opened(kept(folder / recipe / "model.safetensors", partial(write, recipe)))
        for recipe in ("int4", "rot4", "rot3")
    }
    for case, run in (
        ("decoding", partial(decoding, depth=4, steps=48)),
        ("prefill", partial(prefill, length=512)),
    ):
        runs = {recipe: partial(run, model) for recipe, model in models.items()}
        in_turns(runs, 1)
        found = in_turns(runs, options.rounds)
        print(f"  {case}:", *(f"{each} {ratio(found[each], found['int4']):.2f}x" for each in found))
    ours = {"torchq": partial(decoding, opened(checkpoint_of(folder, 860)), 4, 48)}
    theirs = partial(
        bench, path=folder / "gguf/llama.cpp Q4_K_M/model.gguf", threads=threads, prompt=0, steps=48
    )
    in_turns(ours, 1)
    peers = {f"peer {i}": partial(theirs, each) for i, each in enumerate(options.peer, 1)}
    compare("decoding at the KL of Q4_K_M", ours, peers, options.rounds)


if __name__ == "__main__":
    main()
