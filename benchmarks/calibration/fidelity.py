"""Size and fidelity of pretrained models under each recipe. It downloads the models."""

import argparse
import copy
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

import torchq
from benchmarks.model_cases import CALIBRATION, CASES, JUDGED, Case, off_topic
from benchmarks.ops.cpu import machine


def process_bytes(field: str) -> int:
    """Reads the process's present size, "VmRSS", or its peak, "VmHWM"."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def measure(case: Case, recipes: list[str]) -> list[tuple[int, float]]:
    """Prints a line for each recipe, and returns each one's size and distance.

    Each has a new process, or it would reuse memory that an earlier one had freed.
    """
    print(f"{case.name}, by {case.distance.__name__.replace('_', ' ')}", flush=True)
    results = []
    for recipe in recipes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(measure_one, case, recipe, torch.get_num_threads()).result())
    return results


@torch.no_grad()
def measure_one(case: Case, recipe: str, threads: int) -> tuple[int, float]:
    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    original, judged = case.load(), case.batches(case.name, JUDGED, 4)
    expected = [original(**batch) for batch in judged]
    whole = torchq.report(original).bytes_before
    choices, _, megabytes = recipe.partition("@")
    preset, _, data = choices.partition("+")
    options: dict[str, Any] = {"max_bytes": float(megabytes) * 1e6 if megabytes else None}
    data, _, also = data.partition("+")
    if data == "auto":
        options["calibration"] = "auto"
        if "pixel_values" in judged[0]:
            options["example"] = {"pixel_values": 0 * judged[0]["pixel_values"]}
    elif data:
        text = {"data": CALIBRATION, "off-topic": off_topic()}[data]
        options["calibration"] = case.batches(case.name, text, 16) + [also] * bool(also)
    # This makes Linux forget the peak so far.
    Path("/proc/self/clear_refs").write_text("5")
    before = process_bytes("VmRSS")
    model, start, cpu_start = copy.deepcopy(original), time.perf_counter(), time.process_time()
    torchq.quantize_model(model, preset, **options, progress=False)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    peak = process_bytes("VmHWM") - before
    with TemporaryDirectory() as folder:
        torchq.save(model, path := Path(folder, "model.safetensors"))
        size = path.stat().st_size
    pairs = zip(judged, expected, strict=True)
    distance = sum(case.distance(model(**batch), y) for batch, y in pairs) / len(judged)
    sizes = f"{size / 1e6:>7.1f} of {whole / 1e6:.0f} MB"
    costs = f"{seconds:>8.1f} s{cpu_seconds:>8.1f} s of CPU{peak / whole:>6.1f}x memory"
    print(f"  {recipe:<16}{sizes}{distance:>11.5f}{costs}", flush=True)
    return size, float(distance)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=CASES, default=[x for x in CASES if "1.7b" not in x]
    )
    parser.add_argument(
        "--recipes",
        nargs="+",
        default=["int8", "int4", "int4+data"],
        help="presets, each with +data, +off-topic or +auto to calibrate it, and @MB to fit a size",
    )
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(machine())
    for name in options.models:
        measure(CASES[name], options.recipes)


if __name__ == "__main__":
    main()
