"""Size and fidelity of pretrained models under each recipe. It downloads the models."""

import argparse
import copy
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

import torchq
from benchmarks.cpu import machine
from benchmarks.model_cases import CALIBRATION, CASES, JUDGED, Case, off_topic


def measure(case: Case, recipes: list[str]) -> None:
    original = case.load()
    judged = case.batches(case.name, JUDGED, 4)
    expected = [original(**batch) for batch in judged]
    size = torchq.report(original).bytes_before
    print(f"{case.name}, {size / 1e6:.0f} MB, by {case.distance.__name__.replace('_', ' ')}")
    for recipe in recipes:
        preset, _, data = recipe.partition("+")
        text = {"": None, "data": CALIBRATION, "off-topic": data and off_topic()}[data]
        model, batches = copy.deepcopy(original), text and case.batches(case.name, text, 16)
        start = time.perf_counter()
        torchq.quantize_model(model, preset, calibration=batches, progress=False)
        seconds = time.perf_counter() - start
        with TemporaryDirectory() as folder:
            torchq.save(model, path := Path(folder, "model.safetensors"))
            size = path.stat().st_size
        pairs = zip(judged, expected, strict=True)
        distance = sum(case.distance(model(**batch), y) for batch, y in pairs) / len(judged)
        print(f"  {recipe:<16}{size / 1e6:>7.1f} MB{distance:>11.5f}{seconds:>8.1f} s", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--recipes",
        nargs="+",
        default=["int8", "int4", "int4+data"],
        help="presets, each with +data or +off-topic to calibrate it",
    )
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()
    print(machine())
    for name in options.models:
        measure(CASES[name], options.recipes)


if __name__ == "__main__":
    main()
