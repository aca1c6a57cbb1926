"""What torchq's modules import: only the layers below them, and torch by its public names."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import torchq

PACKAGE = Path(torchq.__file__).parent
# From the bottom up, as docs/architecture.md draws them.
LAYERS = [
    ["_library", "_platform", "_torch_internals", "_text"],
    ["_qtypes", "_linear_op", "_memory"],
    ["_tensor", "_recipes"],
    ["_rounding"],
    ["nn"],
    ["_models"],
    ["_calibration", "_migrations", "_graph"],
    ["_runtime"],
    ["_quantize_model", "_report"],
    ["_training", "_storage"],
    ["onnx", "onnxifi", "mxnet", "distributed"],
    ["_integrations"],
    ["transformers"],
    ["diffusers", "_serving"],
    ["_cli"],
    ["__main__"],
]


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


def part_of(module):
    """Returns the folder or the file of the package that a module belongs to."""
    return module.split(".")[1]


def upward_imports(package, layers):
    """Lists the imports of another part of the package that is not in a lower layer."""
    modules = sources(package)
    height = {part: index for index, layer in enumerate(layers) for part in layer}
    return [
        f"{name} imports {other}"
        for name, path in modules.items()
        for other in imported_modules(name, path, modules)
        if "." in name and other.startswith(f"{package.name}.") and part_of(other) != part_of(name)
        if height[part_of(other)] >= height[part_of(name)]
    ]


def test_each_layer_imports_only_those_below_it():
    parts = {part_of(name) for name in sources(PACKAGE) if "." in name}
    assert sorted(parts) == sorted(part for layer in LAYERS for part in layer)
    assert upward_imports(PACKAGE, LAYERS) == []


def test_an_import_from_above_or_beside_is_found(tmp_path):
    (package := tmp_path / "made").mkdir()
    (package / "a.py").write_text("def late():\n    from made import b")
    (package / "b.py").write_text("")
    assert upward_imports(package, [["b"], ["a"]]) == []
    assert upward_imports(package, [["a"], ["b"]]) == ["made.a imports made.b"]
    assert upward_imports(package, [["a", "b"]]) == ["made.a imports made.b"]


def test_only_the_outer_layers_import_transformers_or_peft():
    modules = sources(PACKAGE)
    importers = {
        name
        for name, path in modules.items()
        for other in imported_modules(name, path, modules)
        if other.partition(".")[0] in ("transformers", "diffusers", "peft")
    }
    outer = "_integrations", "transformers", "diffusers", "_serving", "_cli", "_storage.formats"
    assert "torchq._integrations.transformers.config" in importers
    assert [name for name in importers if not name.removeprefix("torchq.").startswith(outer)] == []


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
