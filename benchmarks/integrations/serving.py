"""`torchq serve` beside `llama-server` on the same weights, and beside `generate`.

Each `--peer` is the path of a `llama-server`, with any arguments of its own. `llama-quantize` must
be on the PATH. Each client sends a few prompts in turn, no two of which start alike. With `--soak`
it instead sends that many mixed requests, checks each answer, and watches the server's memory.
"""

import argparse
import http.client
import json
import random
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import transformers

from benchmarks.integrations.generation import FORMATS
from benchmarks.kept_files import kept
from benchmarks.llama_cpp_peer import program, write_gguf
from benchmarks.model_cases import CASES, JUDGED, windows
from benchmarks.ops.cpu import machine
from torchq.transformers import TorchQConfig, fuse_decoder, load

CLIENTS, PROMPT_TOKENS, ANSWER_TOKENS = 8, 200, 100
OURS = {"generation_config": json.dumps({"min_new_tokens": ANSWER_TOKENS})}
THEIRS = {"ignore_eos": True}


class Server(NamedTuple):
    port: int
    process: psutil.Process
    settings: dict[str, Any]


@contextmanager
def running(command: list[Any], settings: dict[str, Any]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen([*map(str, command), "--port", str(port)], **quiet) as process:
        try:
            while not is_ready(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{command} has stopped")
                time.sleep(0.5)
            yield Server(port, process, settings)
        finally:
            process.kill()


def is_ready(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def pieces(server: Server, **body: Any) -> Iterator[str]:
    """Yields the text of a completion as it comes."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        text = json.dumps(body | {"stream": True})
        connection.request("POST", "/v1/completions", text, {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            if response.status != 200:
                raise ValueError(response.read())
            for line in response:
                if line.startswith(b"data: {"):
                    yield from (each["text"] for each in json.loads(line[6:])["choices"])


def wait_for_answer(server: Server, prompt: str) -> float:
    """Returns the seconds to the first token, once the last has come."""
    start = time.perf_counter()
    answer = pieces(
        server, prompt=prompt, max_tokens=ANSWER_TOKENS, temperature=0, **server.settings
    )
    return min(time.perf_counter() for _ in answer) - start


def load_test(server: Server, prompts: list[str], clients: int) -> tuple[float, float]:
    """Returns the answers' tokens a second, and the median seconds to a first token."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        waits = list(pool.map(partial(wait_for_answer, server), prompts))
    return len(prompts) * ANSWER_TOKENS / (time.perf_counter() - start), statistics.median(waits)


def own_rate(model: Any, tokenizer: Any, prompts: list[str]) -> float:
    start, counts = (
        time.perf_counter(),
        dict.fromkeys(("min_new_tokens", "max_new_tokens"), ANSWER_TOKENS),
    )
    for prompt in prompts:
        model.generate(**tokenizer(prompt, return_tensors="pt"), **counts, do_sample=False)
    return len(prompts) * ANSWER_TOKENS / (time.perf_counter() - start)


def compare(servers: dict[str, Server], folder: Path, name: str, rounds: int) -> None:
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), fuse_decoder(load(folder))
    passages = tokenizer.batch_decode(windows(name, JUDGED, 32, PROMPT_TOKENS - 5)[:, 0])
    numbers = iter(random.Random(0).sample(range(1000, 10000), 9000))

    def prompts(count: int) -> list[str]:
        return [f"{next(numbers)} {passages[i % len(passages)]}" for i in range(count)]

    for server in servers.values():
        load_test(server, prompts(2), 2)
    own_rate(model, tokenizer, prompts(1))
    for _ in range(rounds):
        many, few = prompts(2 * CLIENTS), prompts(3)
        found = {who: load_test(server, many, CLIENTS) for who, server in servers.items()}
        rate, wait = found.pop("torchq")
        print(f"  {CLIENTS} clients: {rate:.0f} tokens a second, the first after {wait:.2f} s")
        for who, (its_rate, its_wait) in found.items():
            print(f"    {rate / its_rate:.2f}x {who}, and {wait / its_wait:.2f} of its wait")
        ratios = [
            load_test(servers["torchq"], [p], 1)[0] / own_rate(model, tokenizer, [p]) for p in few
        ]
        print(f"  one client: {statistics.median(ratios):.2f}x generate", flush=True)


def soak(server: Server, count: int) -> None:
    """A tenth of the requests are bad, and a tenth are given up after their first token."""
    choices, words = random.Random(0), JUDGED.split()
    kinds = [
        {
            "prompt": " ".join(words[: choices.choice([0, 60])] + choices.sample(words, 1 + i)),
            "max_tokens": choices.randint(1, 40),
            "temperature": choices.choice([0, 0.8]),
            "seed": i,
        }
        for i in range(150)
    ]
    expected = ["".join(pieces(server, **each)) for each in kinds]

    def is_right(number: int) -> bool:
        kind = random.Random(number).randrange(len(kinds))
        if number % 10 == 3:
            with closing(pieces(server, **kinds[kind] | {"max_tokens": 1000})) as answer:
                return (first := next(answer))[: len(expected[kind])] == expected[kind][
                    : len(first)
                ]
        if number % 10 == 7:
            with suppress(ValueError):
                bad = [{"prompt": JUDGED}, {"prompt": ""}, {"top_p": 2}][number % 3]
                list(pieces(server, **kinds[kind] | bad))
                return False
            return True
        return "".join(pieces(server, **kinds[kind])) == expected[kind]

    with ThreadPoolExecutor(2 * CLIENTS) as pool:
        for start in range(0, count, step := count // 8):
            wrong = list(pool.map(is_right, range(start, start + step))).count(False)
            size = server.process.memory_info().rss / 1e6
            print(f"  {start + step} requests: {wrong} more wrong, and {size:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=[x for x in CASES if "smollm2" in x], default="smollm2")
    parser.add_argument("--peer", action="append", default=[], metavar="COMMAND")
    parser.add_argument("--recipe", choices=FORMATS, default="int4")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--soak", type=int, metavar="COUNT")
    parser.add_argument("--folder", type=Path, help="keeps the models for the next run")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    name, format = CASES[options.model].name, FORMATS[options.recipe]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def write_ours(path: Path) -> None:
        load(name, quantization_config=TorchQConfig(options.recipe)).save_pretrained(path)
        tokenizer.save_pretrained(path)

    def write_theirs(path: Path) -> None:
        write_gguf(load(name), source := path.with_name("F16.gguf"), tokenizer)
        program("quantize", "--token-embedding-type", "q8_0", source, path, format)
        source.unlink()

    print(machine(), f"{options.model}, {options.recipe}", sep="\n")
    with ExitStack() as stack:
        root = (
            options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ) / options.model
        folder = kept(root / options.recipe / "model", write_ours)
        command = [sys.executable, "-m", "torchq", "serve", folder]
        servers = {"torchq": stack.enter_context(running(command, OURS))}
        for number, peer in enumerate(options.peer, 1):
            path = kept(root / format / "model.gguf", write_theirs)
            sizes = "-t", torch.get_num_threads(), "-np", CLIENTS, "-c", 512 * CLIENTS
            command = [*shlex.split(peer), "-m", path, *sizes]
            servers[f"peer {number}"] = stack.enter_context(running(command, THEIRS))
        if options.soak:
            soak(servers["torchq"], options.soak)
        else:
            compare(servers, folder, name, options.rounds)


if __name__ == "__main__":
    main()
