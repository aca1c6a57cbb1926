"""Size, error and speed of each preset on SmolLM2, beside the float32 model in transformers."""

import argparse
import copy
from functools import partial

import torch
import transformers

import torchq
from benchmarks.model_cases import CASES, JUDGED
from benchmarks.ops.cpu import machine
from benchmarks.token_rates import rates, token_times
from torchq.transformers import fuse_decoder

CASE = CASES["smollm2"]
RECIPES: tuple[str, ...] = (
    "int8",
    "int5",
    "int4",
    "int2",
    "w4a16",
    "nf4",
    "fp8",
    "mxfp8",
    "nvfp4",
    "mxfp4",
)
RECIPES += tuple(f"rot{bits}" for bits in range(6, 1, -1))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    recipes = parser.parse_args().recipes
    torch.set_num_threads(2)
    transformers.logging.disable_progress_bar()
    print(machine())
    original = CASE.load()
    pairs = [(batch, original(**batch)) for batch in CASE.batches(CASE.name, JUDGED, 4)]
    print(f"{'recipe':<8}{'MB':>6}{'KL':>9}{'prefill':>9}{'decoding':>10}")
    for recipe in recipes:
        model = torchq.quantize_model(copy.deepcopy(original), recipe, progress=False)
        size = torchq.report(model).bytes_after
        divergence = sum(CASE.distance(model(**batch), y) for batch, y in pairs) / len(pairs)
        contenders = {"ours": fuse_decoder(model), "float32": original}
        runs = {name: partial(token_times, each) for name, each in contenders.items()}
        prefill, decoding = (r["ours"] / r["float32"] for r in rates(runs, 256, rounds=3))
        print(f"{recipe:<8}{size / 1e6:>6.0f}{divergence:>9.4f}{prefill:>8.1f}x{decoding:>9.1f}x")


if __name__ == "__main__":
    main()
