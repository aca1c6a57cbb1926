"""Whole image, text and speech models beside other runtimes.

For each shape it gives the milliseconds a call, the share of the CPU's int8 peak, and the speed as
a ratio to each peer. The share counts the products of linear layers and convolutions, and not those
within attention.
"""

import argparse
import copy
import logging
import math
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

import torchq
from benchmarks.floors import Floors
from benchmarks.fusion import inference_peers as peers
from benchmarks.fusion.inference_cases import CASES, TEXTS, Case, Inputs
from benchmarks.kept_files import kept
from benchmarks.ops.cpu import machine
from benchmarks.timing import race

PEERS = "float", "torch.ao", "ONNX Runtime", "OpenVINO"


def contenders(case: Case, folder: Path) -> dict[str, Callable[[], peers.Runner]]:
    """Returns a maker for each way to run the model. Files already in the folder are reused."""
    model, batches = case.load(), case.data(TEXTS["calibration"])
    example = batches[0]

    def written(name: str, write: Callable[[Path], object], suffix: str = "onnx") -> Path:
        return kept(folder / name / f"model.{suffix}", write)

    @cache
    def quantized(recipe: str) -> torch.nn.Module:
        result = copy.deepcopy(model)
        if "static" not in recipe:
            return torchq.quantize_model(result, recipe, progress=False)

        def calibrate(path: Path) -> None:
            options = {"calibration": batches, "progress": False}
            torchq.save(torchq.quantize_model(copy.deepcopy(model), recipe, **options), path)

        return torchq.load(result, written(f"calibrated-{recipe}", calibrate, "safetensors"))

    def fused(recipe: str) -> peers.Runner:
        source, start = quantized(recipe), time.perf_counter()
        result = torchq.fuse(source, example)
        print(f"  fusing {recipe} took {time.perf_counter() - start:.1f} s")
        return result

    def exported(recipe: str, *, vnni: bool = False) -> peers.Runner:
        auto = torch.export.Dim.AUTO
        sizes = [{0: auto, 1: auto} if len(example) > 1 else {0: auto} for _ in example]
        write = partial(
            torchq.onnx.export,
            quantized(recipe),
            example,
            target="onnxruntime",
            vnni=vnni,
            dynamic_shapes=sizes,
        )
        return peers.in_onnx_runtime(written(f"torchq-{recipe}{'-vnni' * vnni}", write))

    def floats() -> Path:
        return written("float", partial(peers.export_floats, model, example))

    def onnx_runtime_static() -> peers.Runner:
        write = partial(peers.onnx_runtime_static, floats(), batches)
        return peers.in_onnx_runtime(written("onnxruntime-static", write))

    def onnx_runtime_dynamic() -> peers.Runner:
        write = partial(peers.onnx_runtime_dynamic, floats(), model.model.config)
        return peers.in_onnx_runtime(written("onnxruntime-dynamic", write))

    def openvino() -> peers.Runner:
        write = partial(peers.openvino_static, floats(), batches, not case.is_convolutional)
        return peers.in_openvino(written("openvino", write, "xml"))

    makers = {"float": lambda: model}
    if case.is_convolutional:
        makers["torch.ao"] = partial(peers.torch_static, model, batches)
    else:
        makers["torch.ao"] = partial(peers.torch_dynamic, model)
        makers["ONNX Runtime (dynamic)"] = onnx_runtime_dynamic
    if has_static := case.is_convolutional or case.both_forms:
        makers["ONNX Runtime (static)"] = onnx_runtime_static
    makers["OpenVINO"] = openvino
    for recipe in ["int8", "int8-static", "int4"] if has_static else ["int8", "int4"]:
        makers[recipe] = partial(quantized, recipe)
        makers[f"{recipe} fused"] = partial(fused, recipe)
        makers[f"{recipe} exported"] = partial(exported, recipe)
        makers[f"{recipe} for VNNI"] = partial(exported, recipe, vnni=True)
    return makers


def layer_products(model: torch.nn.Module, inputs: Inputs) -> int:
    """Counts the multiplications that the linear layers and convolutions do in one call."""
    counts = []
    hooks = [
        module.register_forward_hook(
            lambda layer, _, output: counts.append(output.numel() * layer.weight[0].numel())
        )
        for module in model.modules()
        if isinstance(module, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d)
    ]
    model(*inputs)
    for hook in hooks:
        hook.remove()
    return sum(counts)


def without_form(who: str) -> str:
    return who.partition(" (")[0]


def print_ratios(times: list[dict[str, float]]) -> None:
    theirs = [who for who in times[0] if without_form(who) in PEERS]
    for who in times[0]:
        if who not in theirs:
            for peer in theirs:
                cells = "".join(f"{each[peer] / each[who]:>8.2f}x" for each in times)
                print(f"  {f'{who} / {peer}':<48}{cells}", flush=True)


def measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    case = CASES[name]
    print(f"{name}, with the error as {case.error.__name__.replace('_', ' ')}", flush=True)
    makers = contenders(case, folder)
    usual = [who for who in makers if who != "OpenVINO" and "int4" not in who]
    chosen = {*(options.only or usual), *options.also}
    runners = {who: make() for who, make in makers.items() if {who, without_form(who)} & chosen}
    if absent := chosen - {*makers, *map(without_form, makers)}:
        print(f"  it has no contender called {' or '.join(sorted(absent))}")
    floating, judged = makers["float"](), case.data(TEXTS["judged"])
    peak = Floors().peaks.get("int8", math.nan)
    times, least_times = [], []
    for cut in case.timed.values():
        inputs = tuple(cut(tensor).contiguous() for tensor in judged[0])
        least_times.append(layer_products(floating, inputs) / peak)
        times.append(
            race({who: partial(run, *inputs) for who, run in runners.items()}, options.seconds)
        )
    expected = torch.cat([floating(*batch) for batch in judged])
    shapes = "".join(f"{shape:>14}" for shape in case.timed)
    print(f"  {f'peak {2 * peak / 1e12:.2f} TOP/s':<24}{shapes}{'error':>9}")
    for who, run in runners.items():
        error = case.error(torch.cat([run(*batch) for batch in judged]), expected)
        cells = "".join(
            f"{each[who] * 1e3:>9.2f}{least / each[who]:>5.0%}"
            for each, least in zip(times, least_times, strict=True)
        )
        print(f"  {who:<24}{cells}{error:>9.4f}", flush=True)
    print_ratios(times)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--only", nargs="+", help="contenders, such as float or 'int8 fused'")
    parser.add_argument("--also", nargs="+", default=[], help="such as OpenVINO or 'int4 fused'")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="least time spent on a shape")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep converted models")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.threads)
    print(machine())
    with TemporaryDirectory() as temporary:
        for name in options.models:
            measure(name, (options.keep or Path(temporary)) / name, options)


if __name__ == "__main__":
    main()
