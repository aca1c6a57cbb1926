"""Recurrent layers beside torch's float ones and torch.ao's dynamic ones."""

import argparse
import copy
import itertools
import warnings
from functools import partial
from typing import Any

import torch

import torchq
from benchmarks.ops.cpu import machine
from benchmarks.timing import race

# Each case's class, width, layers and steps.
CASES = {
    "LSTM": (torch.nn.LSTM, 512, 2, 100),
    "GRU": (torch.nn.GRU, 512, 2, 100),
    "RNN": (torch.nn.RNN, 512, 2, 100),
    "small LSTM": (torch.nn.LSTM, 128, 2, 100),
    "tiny LSTM": (torch.nn.LSTM, 32, 1, 100),
    "large LSTM": (torch.nn.LSTM, 1024, 2, 35),
    "LSTM, one step": (torch.nn.LSTM, 512, 2, 1),
    "LSTMCell": (torch.nn.LSTMCell, 512, None, None),
}


def measure(name: str, batch: int, options: argparse.Namespace) -> None:
    layer_class, width, layers, steps = CASES[name]
    source = torch.nn.Sequential(layer_class(width, width, *filter(None, [layers]))).eval()
    x = torch.randn(*filter(None, [steps]), batch, width)
    models: dict[str, Any] = {"float32": source}
    # torch.ao has no quantized nn.RNN.
    if layer_class is not torch.nn.RNN:
        models["torch.ao"] = torch.ao.quantization.quantize_dynamic(source)
    peers = list(models)
    models |= {each: torchq.quantize_model(copy.deepcopy(source), each) for each in options.recipes}
    times = race({each: partial(model, x) for each, model in models.items()}, options.seconds)
    best, expected = min(times[peer] for peer in peers), source(x)[0]
    cells = [
        f"{each} {times[each] * 1e3:.3g} ms, {best / times[each]:.2f}x, "
        f"error {(model(x)[0] - expected).norm() / expected.norm():.1%}"
        for each, model in models.items()
    ]
    print(f"{name:<15}{batch:>3}  ", " | ".join(cells), flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2, help="least time spent on a case")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--recipes", nargs="+", default=["int8", "int4"])
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "(?s).*deprecated")
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print(machine(), "Each ratio is over the faster peer.", sep="\n")
    for name, batch in itertools.product(options.cases, options.batches):
        measure(name, batch, options)


if __name__ == "__main__":
    main()
