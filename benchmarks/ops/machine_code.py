"""Reads what each CUDA kernel costs from its machine code, and fails if one is over its budget.

It needs no GPU. `make inspect-cuda` compiles the files that it takes.
"""

import argparse
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import files
from pathlib import Path
from typing import NamedTuple

MOST_INSTRUCTIONS_FOR_INT4 = 4
_ACCESSES = "LDGSTS", "LDG", "LDS", "STG"
_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


class Instruction(NamedTuple):
    address: int
    name: str  # with its modifiers, such as LDG.E.128
    operands: str


class Kernel(NamedTuple):
    name: str
    registers: int
    stack_bytes: int
    code: list[Instruction]


def cuobjdump(option: str, cubin: Path) -> str:
    """Runs the one from NVIDIA's wheel, since not every toolkit has it."""
    program = next(
        f for f in files("nvidia-cuda-cuobjdump") or () if f.name == "cuobjdump"
    ).locate()
    environment = os.environ | {"NVDISASM_PATH": str(Path(program).parent)}
    printed = subprocess.check_output([program, option, cubin], env=environment)
    return subprocess.check_output(["c++filt"], input=printed).decode()


def kernels_in(cubin: Path) -> Iterator[Kernel]:
    usage = re.findall(r"Function (.*):\s+REG:(\d+) STACK:(\d+)", cuobjdump("-res-usage", cubin))
    resources = {name: (int(registers), int(stack)) for name, registers, stack in usage}
    for listing in cuobjdump("-sass", cubin).split("Function : ")[1:]:
        name = listing.partition("\n")[0]
        lines = re.findall(r"/\*(\w{4,})\*/\s+(?:@\S+ )?([\w.]+)(.*);", listing)
        code = [Instruction(int(address, 16), *rest) for address, *rest in lines]
        short = re.sub(r"^void |torchq::(cuda::)?|\(anonymous namespace\)::", "", name)
        short = re.sub(r"(?<=[>\w])\(.*", "", short).replace(" >", ">")
        yield Kernel(short, *resources[name], code)


def hot_loop(code: list[Instruction]) -> list[Instruction]:
    """Returns the shortest loop that has tensor-core products, with any branches that it skips."""
    jumps = [(int(i.operands.split()[-1], 16), i.address) for i in code if i.name[:3] == "BRA"]
    loops = ([i for i in code if start <= i.address <= end] for start, end in jumps if start < end)
    return min((loop for loop in loops if any(i.name[:4] == "HMMA" for i in loop)), key=len)


def accesses(code: list[Instruction]) -> Counter[tuple[str, int]]:
    """Counts the accesses to memory, by their kind and their bytes."""
    names = (instruction.name.split(".") for instruction in code)
    return Counter(
        (kind, next((_WIDTHS[m] for m in modifiers if m in _WIDTHS), 4))
        for kind, *modifiers in names
        if kind in _ACCESSES
    )


def faults_of(kernel: Kernel) -> Iterator[str]:
    """Prints a line about the kernel, and yields whatever is wrong with it."""
    is_linear = kernel.name.startswith("tensor_core_kernel")
    code, cost = hot_loop(kernel.code) if is_linear else kernel.code, ""
    found = accesses(code)
    if is_linear:
        rows = int(re.findall(r"\d+", kernel.name)[-1])
        # A product gives each thread 8 weights, and is repeated for each 8 rows.
        weights = 8 * sum(i.name.startswith("HMMA") for i in code) / (rows / 8)
        cost = f"{len(code) / weights:.2f}"
        is_int4 = re.search(r"Integers<\w+, 4>, Scales<", kernel.name) and rows <= 16
        if is_int4 and len(code) / weights > MOST_INSTRUCTIONS_FOR_INT4:
            yield f"it has {cost} instructions a weight"
        if kernel.stack_bytes:
            yield f"it spills {kernel.stack_bytes} bytes"
        if not found["LDGSTS", 16]:
            yield "it has no asynchronous copy of 16 bytes"
    elif re.search(r"\bTyped<(float|B?Float16)", kernel.name) and not (
        found["LDG", 16] or found["STG", 16]
    ):
        yield "it has no access of 16 bytes"
    widths = " ".join(f"{count}x{kind}.{size}" for (kind, size), count in sorted(found.items()))
    print(f"{cost:>6}{kernel.registers:>6}{kernel.stack_bytes:>7}  {kernel.name}  {widths}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cubins", type=Path, nargs="+")
    faults = []
    print("Instructions a weight, registers, bytes spilled, the kernel, and its accesses by size")
    for cubin in parser.parse_args().cubins:
        print(cubin)
        kernels = sorted(kernels_in(cubin))
        faults += [f"{cubin}: {k.name}: {fault}" for k in kernels for fault in faults_of(k)]
        faults += [f"{cubin} has no kernels"] * (not kernels)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
