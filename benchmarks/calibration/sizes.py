"""KL divergence against size, for torchq, llama.cpp and bitsandbytes on one language model.

torchq and llama.cpp's importance matrix get the same text. It needs llama.cpp's programs on the
PATH, and `python -m pip install llama-cpp-python gguf bitsandbytes`.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, NamedTuple

import gguf
import llama_cpp
import torch
import transformers
from matplotlib.figure import Figure

from benchmarks.calibration.fidelity import measure
from benchmarks.llama_cpp_peer import with_importance
from benchmarks.model_cases import CALIBRATION, CASES, JUDGED

CASE = CASES["smollm2"]
GGUF_TYPES = "Q2_K", "IQ3_M", "Q3_K_M", "Q4_0", "IQ4_XS", "Q4_1", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"
Judge = Callable[[Callable[..., Any]], float]


class Point(NamedTuple):
    label: str
    size: int
    divergence: float


def llama_cpp_points(original: Any, judge: Judge, folder: Path) -> Iterator[Point]:
    """A size leaves out the tokenizer, which the others keep in a file of its own."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(CASE.name)
    _, quantize = with_importance(original, tokenizer, CALIBRATION, folder)
    for name in GGUF_TYPES:
        path = quantize(name)
        model = llama_cpp.Llama(str(path), logits_all=True, n_threads_batch=2, verbose=False)

        def predict(input_ids: torch.Tensor, model: Any = model) -> Any:
            model.reset()
            model.eval(input_ids[0].tolist())
            return SimpleNamespace(logits=torch.tensor(model.scores[None, : input_ids.shape[1]]))

        size = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)
        yield Point(name, size, judge(predict))
        model.close()


def bitsandbytes_points(judge: Judge, folder: Path) -> Iterator[Point]:
    """It leaves the table floating, so the model is in bfloat16, as its users have it."""
    four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    settings = {"NF4": {"load_in_4bit": True, **four_bits}, "int8": {"load_in_8bit": True}}
    for name, options in settings.items():
        config = transformers.BitsAndBytesConfig(**options)
        model = CASE.loader.from_pretrained(
            CASE.name, dtype=torch.bfloat16, quantization_config=config
        )
        model.save_pretrained(folder)

        def predict(input_ids: torch.Tensor, model: Any = model) -> Any:
            return SimpleNamespace(logits=model(input_ids).logits.float())

        yield Point(name, (folder / "model.safetensors").stat().st_size, judge(predict))


def torchq_points(recipes: dict[str, str]) -> list[Point]:
    found = measure(CASE, list(recipes))
    return [Point(label, *result) for label, result in zip(recipes.values(), found, strict=True)]


def draw(series: dict[str, list[Point]], path: Path) -> None:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for (name, points), style in zip(series.items(), "oDs^", strict=True):
        places = [(point.size / 1e6, point.divergence) for point in points]
        (line,) = axes.plot(*zip(*places, strict=True), style, label=name, markersize=5)
        for point, place in zip(points, places, strict=True):
            beside = {"xytext": (5, 1), "textcoords": "offset points"}
            axes.annotate(point.label, place, fontsize=7, color=line.get_color(), **beside)
    axes.set(yscale="log", xlabel="MB", ylabel="KL divergence from float32 (lower is better)")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_title(CASE.name.partition("/")[2])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, default=Path("docs/sizes.svg"))
    chart = parser.parse_args().chart
    torch.set_num_threads(2)
    original, judged = CASE.load(), CASE.batches(CASE.name, JUDGED, 4)
    pairs = [(batch, original(**batch)) for batch in judged]

    def judge(predict: Callable[..., Any]) -> float:
        return sum(float(CASE.distance(predict(**batch), y)) for batch, y in pairs) / len(pairs)

    with TemporaryDirectory() as folder:
        peers = {
            "llama.cpp, importance matrix": list(llama_cpp_points(original, judge, Path(folder))),
            "bitsandbytes": list(bitsandbytes_points(judge, Path(folder))),
        }
    for name, points in peers.items():
        print(name)
        for label, size, divergence in points:
            print(f"  {label:<16}{size / 1e6:>7.1f} MB{divergence:>11.5f}")
    ours = {
        "torchq, calibrated": {
            **{f"rot4+data@{size}": "rotated" for size in (55, 70, 88)},
            "int4+data": "int4",
        },
        "torchq, with no data": {"rot4+auto@70": "rotated", "rot6": "rot6", "int8": "int8"},
    }
    draw({name: torchq_points(recipes) for name, recipes in ours.items()} | peers, chart)


if __name__ == "__main__":
    main()
