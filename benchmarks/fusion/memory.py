"""How steady a large op's time is from call to call, and how much memory fused models hold."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

import torchq
from benchmarks import model_cases
from benchmarks.fusion.inference_cases import CASES, TEXTS
from benchmarks.ops.cpu import machine
from torchq._runtime.packing import PackedBuffers
from torchq.transformers import fuse_decoder


def twenty_calls(call: Callable[[], object], between: Callable[[], object]) -> str:
    call()
    times = []
    for _ in range(20):
        between()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    median = statistics.median(times)
    return f"{median * 1e3:7.2f} ms, slowest {max(times) / median:.2f}x"


def other_work() -> None:
    """Allocates, fills and frees more than the ops do, and then leaves the machine idle."""
    torch.ones(48 << 20).sum()
    time.sleep(0.05)


def steadiness(rows: int, columns: int) -> None:
    x, scale = torch.randn(rows, columns), torch.tensor(0.03)
    codes, ops = torch.ops.torchq.quantize(x, scale), torch.ops.torchq
    calls = {
        "quantize": lambda: ops.quantize(x, scale),
        "quantize, out=": lambda: ops.quantize(x, scale, out=codes),
        "dequantize": lambda: ops.dequantize(codes, scale),
    }
    for name, call in calls.items():
        alone, apart = twenty_calls(call, lambda: None), twenty_calls(call, other_work)
        print(f"{rows}x{columns} {name:<15}{alone}; with other work {apart}")


def tensor_bytes() -> int:
    """The bytes of every tensor that Python can reach, counting shared memory once."""
    gc.collect()
    tensors = (
        each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)
    )
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cpu)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def footprint(name: str, recipe: str) -> None:
    batches = CASES[name].data(TEXTS["calibration"])[:1]
    before = tensor_bytes()
    calibration = batches if "static" in recipe else None
    model = torchq.quantize_model(
        CASES[name].load(), recipe, calibration=calibration, progress=False
    )
    with TemporaryDirectory() as folder:
        torchq.save(model, path := Path(folder, "model.safetensors"))
        saved = path.stat().st_size
    model = torchq.fuse(model)
    model(*batches[0]), model(*batches[0])  # The second call frees the codes that were packed.
    tables = [each._buffers for each in model.modules() if type(each._buffers) is PackedBuffers]
    packed = sum(form.nbytes for table in tables for form in table._forms.values())
    held = tensor_bytes() - before + packed
    print(f"{name}, {recipe}: {saved / 1e6:.1f} MB saved, and {held / saved:.3f}x of that fused")


def resident_bytes() -> int:
    """What the process has in memory, apart from mapped files such as libraries."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("RssAnon:")[2].split()[0])


def decoder_footprint(folder: str) -> str:
    """How much a new process grows as it loads a saved model, fuses it and generates."""

    def generate(model: Any, tokens: int) -> Any:
        prompt = torch.arange(tokens)[None] % model.config.vocab_size
        options = {"max_new_tokens": 16, "eos_token_id": None, "return_dict_in_generate": True}
        return fuse_decoder(model).generate(prompt, attention_mask=prompt >= 0, **options).cache

    # A tiny model first, so that the modules which transformers imports late are not counted.
    tiny = transformers.LlamaConfig(vocab_size=9, hidden_size=64, num_hidden_layers=1)
    generate(torchq.quantize_model(transformers.LlamaForCausalLM(tiny)), 4)
    before = resident_bytes()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    cache = generate(model, 1024)
    cached = sum(layer.pages.nbytes for layer in cache.layers)
    time.sleep(2.5)  # Freed workspaces are kept for two seconds.
    held, saved = resident_bytes() - before, Path(folder, "model.safetensors").stat().st_size
    return (
        f"{saved / 1e6:.0f} MB saved, {cached / 1e6:.0f} MB cached for {cache.get_seq_length()} "
        f"tokens, and {held / (saved + cached):.3f}x of those resident"
    )


def decoder_footprints() -> None:
    for recipe in ("int8", "int4"):
        with TemporaryDirectory() as folder, get_context("spawn").Pool(1) as pool:
            model = model_cases.CASES["smollm2"].load()
            torchq.quantize_model(model, recipe, progress=False).save_pretrained(folder)
            print(f"smollm2, {recipe}:", pool.apply(decoder_footprint, [folder]))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=CASES, default=list(CASES)[:5])
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(machine())
    steadiness(4096, 8192)
    steadiness(1024, 2048)
    for name in options.models:
        for recipe in ["int8", "int4"] + ["int8-static"] * CASES[name].is_convolutional:
            footprint(name, recipe)
    decoder_footprints()


if __name__ == "__main__":
    main()
