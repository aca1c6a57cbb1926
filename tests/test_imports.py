"""What torchq's modules import: one another without a cycle, and torch by its public names."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import torchq

PACKAGE = Path(torchq.__file__).parent


def sources(package):
    """Maps the name of each of the package's modules to its file."""
    return {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in sorted(package.rglob("*.py"))
    }


def imported_modules(name, path, modules):
    """Yields every module that a file imports, wherever in the file the statement stands."""
    folder = name.split(".") if path.name == "__init__.py" else name.split(".")[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = folder[: len(folder) + 1 - node.level] if node.level else []
            source = ".".join(filter(None, [*parents, node.module]))
            for alias in node.names:
                submodule = f"{source}.{alias.name}"
                yield submodule if submodule in modules else source


def find_cycle(package):
    """Returns the modules along one cycle of imports, or an empty list."""
    modules = sources(package)
    graph = {name: sorted(imported_modules(name, path, modules)) for name, path in modules.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def test_imports_run_one_way():
    assert "torchq._tensor.qtensor" in sources(PACKAGE)
    assert find_cycle(PACKAGE) == []


def test_the_core_imports_nothing_that_knows_transformers_or_peft():
    modules = sources(PACKAGE)
    outer = "torchq.transformers", "torchq._integrations", "torchq.__main__"
    core = {n: path for n, path in modules.items() if n != "torchq" and not n.startswith(outer)}
    imported = {each for n, path in core.items() for each in imported_modules(n, path, modules)}
    assert "torchq._models.listeners" in imported
    assert [each for each in imported if each.startswith((*outer, "transformers", "peft"))] == []


@pytest.mark.parametrize(
    ("statement", "cycle"),
    [
        ("import os", set()),
        ("from made import leaf", set()),
        ("import made.high", {"made.high", "made.inner.low"}),
        ("from made import high", {"made.high", "made.inner.low"}),
        ("from ..high import VALUE", {"made.high", "made.inner.low"}),
        ("if TYPE_CHECKING:\n    from made.high import VALUE", {"made.high", "made.inner.low"}),
        ("def late():\n    from .. import high", {"made.high", "made.inner.low"}),
        ("from made import VALUE", {"made", "made.high", "made.inner.low"}),
    ],
)
def test_each_kind_of_import_can_close_a_cycle(tmp_path, statement, cycle):
    package = tmp_path / "made"
    (package / "inner").mkdir(parents=True)
    files = {
        "__init__.py": "from .high import VALUE",
        "high.py": "from made.inner import low\nVALUE = 1",
        "leaf.py": "",
        "inner/__init__.py": "",
        "inner/low.py": statement,
    }
    for name, text in files.items():
        (package / name).write_text(text)
    assert set(find_cycle(package)) == cycle


def private_torch_names(source):
    """Returns the dotted paths into torch that the source uses and that have a private part."""
    nodes = list(ast.walk(ast.parse(source)))
    paths, bound = set(), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                paths.add(alias.name)
                root = alias.name.partition(".")[0]
                bound[alias.asname or root] = alias.name if alias.asname else root
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                bound[alias.asname or alias.name] = f"{node.module}.{alias.name}"
    paths.update(bound.values())

    def path_of(node):
        match node:
            case ast.Name(id=name):
                return bound.get(name, "")
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr" | "hasattr"),
                    args=[owner, ast.Constant(value=name), *_],
                )
            ):
                return f"{path_of(owner)}.{name}"
        return ""

    paths.update(map(path_of, nodes))
    return {
        path
        for path in paths
        if path.startswith("torch.")
        and not path.startswith(("torch.ops.torchq.", "torch.ops.aten."))
        and any(part.startswith("_") and not part.startswith("__") for part in path.split("."))
    }


def test_private_names_of_torch_stay_in_one_module():
    found = {
        name: private_torch_names(path.read_text(encoding="utf-8"))
        for name, path in sources(PACKAGE).items()
    }
    assert found.pop("torchq._torch_internals")
    assert {name: paths for name, paths in found.items() if paths} == {}


@pytest.mark.parametrize(
    ("source", "is_private"),
    [
        ("import torch._dynamo", True),
        ("from torch.utils._pytree import tree_map", True),
        ("from torch import _C as compiled", True),
        ("import torch\ndef late(): return torch._C.DispatchKey", True),
        ("import torch.distributed as dist\ndist._functional_collectives", True),
        ("from torch import Tensor\nTensor._make_subclass", True),
        ("import torch\ngetattr(torch.nn, '_reduction', None)", True),
        ("import torch\ntorch.__version__, torch.nn.Module.__init__", False),
        ("import torch\ntorch.ops.torchq._linear.default, torch.ops.aten._to_copy", False),
        ("from torchq._library import ops\nops._linear", False),
    ],
)
def test_each_way_to_reach_a_private_name_is_found(source, is_private):
    assert bool(private_torch_names(source)) == is_private


def test_importing_torchq_loads_nothing_slow():
    program = (
        "import sys, torch; before = set(sys.modules); import torchq; "
        "print(*set(sys.modules) - before)"
    )
    added = subprocess.check_output([sys.executable, "-c", program], cwd=PACKAGE.parent, text=True)
    slow = {"torch.distributed.tensor", "torch._dynamo", "sympy", "transformers", "onnxscript"}
    assert "torchq" in added.split() and slow.isdisjoint(added.split())
