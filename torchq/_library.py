"""Loads the adapter for the installed torch, which registers ``torch.ops.torchq``."""

import importlib.util
import shlex
import sys
from pathlib import Path
from types import ModuleType

import torch

from torchq_build import layout

_NATIVE = Path(__file__).with_name(layout.NATIVE)


def _find_adapter() -> Path:
    if not (_NATIVE / layout.SOURCES).exists():
        raise ImportError(
            f"torchq was imported from {_NATIVE.parent}, where it has not been compiled. Inside a "
            "checkout, the source folder hides an installed torchq: run Python from another "
            "folder, or compile this one with `python -m pip install -e .`"
        )
    names = [layout.adapter_name(torch.__version__, cuda) for cuda in (torch.version.cuda, None)]
    included = layout.adapters_in(_NATIVE)
    if found := [included[name] for name in names if name in included]:
        return found[0]
    cached = layout.adapters_in(layout.cache_for(_NATIVE))
    if found := [cached[name] for name in names if name in cached]:
        return found[0]
    raise ImportError(
        f"torchq has no adapter for torch {torch.__version__} on this Python, only for "
        f"{', '.join(sorted(included)) or 'other Pythons'}. With a C++ compiler, this makes one:\n"
        f"    {shlex.quote(sys.executable)} -m torchq_build"
    )


def _load(module_file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("torchq._C", module_file)
    assert spec and spec.loader
    try:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise ImportError(
            f"torchq's compiled library failed to load: {error}\n"
            "Build it for this torch, from the folder, sdist or git URL that torchq came from:\n"
            "    python -m pip install --force-reinstall --no-deps --no-cache-dir SOURCE"
        ) from error
    return module


_ADAPTER = _find_adapter()
native = _load(_ADAPTER / layout.module_file())

# Reports a mistaken TORCHQ_ISA at once, and not from the middle of a model.
native.current_isa()

ops = torch.ops.torchq


def cpu_isa() -> str:
    """Names the CPU kernels in use: "avx512", "avxvnni", "avx2", "neon" or "portable".

    They are the best that the CPU has, unless the environment variable ``TORCHQ_ISA`` names others.

    Examples:
        >>> torchq.cpu_isa() in ("avx512", "avxvnni", "avx2", "neon", "portable")
        True
    """
    return str(native.current_isa())


def library_path() -> Path:
    """Returns the shared library that a C++ program links to run models that use the ops.

    Examples:
        >>> torchq.library_path().stem
        'libtorchq'
    """
    return _ADAPTER / layout.library_file(layout.OPS)
