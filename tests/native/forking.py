"""Forks in many ways, for test_fork.py, and prints what became of each.

Each case has a process of its own, forked from this one, which never starts a thread.
"""

import os
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

FOLDER = Path(sys.argv[1])
X = torch.linspace(-1, 1, 16 * 512).view(16, 512)


def in_a_child(work, seconds=30):
    """Returns "passed", "failed" or "hung"."""
    if (child := os.fork()) == 0:
        signal.alarm(seconds)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {0: "passed", -signal.SIGALRM: "hung"}.get(status, "failed")


def use_torchs_threads():
    assert torch.get_num_threads() == 2
    assert (torch.ones(1 << 20) + 1).sum() == 2 << 20


def check_child(call):
    """The child gives what its parent does, which then still has threads too."""
    result = FOLDER / f"{os.getpid()}-{threading.get_ident()}.pt"

    def work():
        with torch.no_grad():
            torch.save(call(), result)
        use_torchs_threads()
        assert len(os.listdir("/proc/self/task")) > 1

    outcome = in_a_child(work)
    assert outcome == "passed", f"the child {outcome}"
    with torch.no_grad():
        assert torch.equal(torch.load(result), call())


def floating():
    return nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512)).eval()


def quantized():
    import torchq

    return torchq.quantize_model(floating(), "int8")


def load():
    model = torchq.load(floating(), FOLDER / "layers")
    check_child(lambda: model(X))


def from_pretrained():
    model = hf.LlamaForCausalLM.from_pretrained(FOLDER / "llama")
    check_child(lambda: model(torch.arange(16)[None]).logits)


def quantize_model():
    model = quantized()
    check_child(lambda: model(X))


def fuse():
    model = torchq.fuse(quantized(), X)
    check_child(lambda: model(X))


def from_a_thread():
    use_torchs_threads()
    ThreadPoolExecutor(1).submit(quantize_model).result()


def beside_a_busy_thread():
    model, done = quantized().requires_grad_(False), threading.Event()
    expected = model(X)

    def compute():
        while not done.is_set():
            assert torch.equal(model(X), expected)

    busy = ThreadPoolExecutor(1).submit(compute)
    for _ in range(10):
        check_child(lambda: model(X))
    done.set()
    busy.result()


def twice():
    model = quantized()
    assert in_a_child(lambda: (model(X), check_child(lambda: model(X)))) == "passed"


def late_with_a_dead_pool():
    """As a DataLoader's worker has. The fork must not wait for that pool's threads."""

    def worker():
        torch.set_num_threads(1)
        model = quantized()
        assert in_a_child(lambda: model(X)) == "passed"

    use_torchs_threads()
    assert in_a_child(worker, seconds=60) == "passed"


def late_with_its_own_pool():
    quantize_model()


def save_folders():
    torchq.save(quantized(), FOLDER / "layers")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512}
    llama = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=1))
    torchq.quantize_model(llama, "int8").save_pretrained(FOLDER / "llama")


def report(*cases):
    for case in cases:
        print(case.__name__, in_a_child(case, seconds=180), flush=True)


if __name__ == "__main__":
    report(late_with_a_dead_pool, late_with_its_own_pool)

    import transformers as hf

    import torchq
    import torchq.transformers

    report(save_folders, load, from_pretrained, quantize_model, fuse)
    report(from_a_thread, beside_a_busy_thread, twice)
