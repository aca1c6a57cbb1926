"""Whole image, text and speech models beside other runtimes: milliseconds a call, and error."""

import argparse
import copy
import logging
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

import torchq
from benchmarks.fusion import inference_peers as peers
from benchmarks.fusion.inference_cases import CASES, TEXTS, Case
from benchmarks.ops.cpu import machine
from benchmarks.timing import race


def contenders(case: Case, folder: Path) -> dict[str, Callable[[], peers.Runner]]:
    """Returns a maker for each way to run the model. Files already in the folder are reused."""
    model, batches = case.load(), case.data(TEXTS["calibration"])
    example = batches[0]

    def written(name: str, write: Callable[[Path], object]) -> Path:
        if not (path := folder / f"{name}.onnx").exists():
            write(path)
        return path

    @cache
    def quantized(recipe: str) -> torch.nn.Module:
        calibration = batches if "static" in recipe else None
        return torchq.quantize_model(
            copy.deepcopy(model), recipe, calibration=calibration, progress=False
        )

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

    def onnx_runtime() -> peers.Runner:
        if case.is_convolutional:
            write = partial(peers.onnx_runtime_static, floats(), batches)
        else:
            write = partial(peers.onnx_runtime_dynamic, floats(), model.model.config)
        return peers.in_onnx_runtime(written("peer", write))

    makers = {
        "float": lambda: model,
        "torch.ao": partial(peers.torch_static, model, batches)
        if case.is_convolutional
        else partial(peers.torch_dynamic, model),
        "ONNX Runtime": onnx_runtime,
        "OpenVINO": lambda: peers.openvino_static(floats(), batches, not case.is_convolutional),
    }
    for recipe in ["int8", "int8-static", "int4"] if case.is_convolutional else ["int8", "int4"]:
        makers[recipe] = partial(quantized, recipe)
        makers[f"{recipe} fused"] = partial(fused, recipe)
        makers[f"{recipe} exported"] = partial(exported, recipe)
        makers[f"{recipe} for VNNI"] = partial(exported, recipe, vnni=True)
    return makers


def measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    case = CASES[name]
    print(f"{name}, with the error as {case.error.__name__.replace('_', ' ')}", flush=True)
    makers = contenders(case, folder)
    chosen = options.only or [who for who in makers if who != "OpenVINO" and "int4" not in who]
    runners = {who: make() for who, make in makers.items() if who in [*chosen, *options.also]}
    judged = case.data(TEXTS["judged"])
    times = []
    for cut in case.timed.values():
        inputs = [cut(tensor).contiguous() for tensor in judged[0]]
        times.append(
            race({who: partial(run, *inputs) for who, run in runners.items()}, options.seconds)
        )
    expected = torch.cat([makers["float"]()(*batch) for batch in judged])
    print(f"  {'':<22}" + "".join(f"{shape:>9}" for shape in case.timed) + f"{'error':>9}")
    for who, run in runners.items():
        error = case.error(torch.cat([run(*batch) for batch in judged]), expected)
        cells = "".join(f"{each[who] * 1e3:>9.2f}" for each in times)
        print(f"  {who:<22}{cells}{error:>9.4f}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--only", nargs="+", help="contenders, such as float or 'int8 fused'")
    parser.add_argument("--also", nargs="+", default=[], help="such as OpenVINO or 'int4 fused'")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="least time spent on a shape")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and find ONNX files")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.threads)
    print(machine())
    with TemporaryDirectory() as temporary:
        for name in options.models:
            (folder := (options.keep or Path(temporary)) / name).mkdir(parents=True, exist_ok=True)
            measure(name, folder, options)


if __name__ == "__main__":
    main()
