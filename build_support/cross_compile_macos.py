"""Compiles and links the torch-free library for macOS on Apple silicon, with zig, on any system."""

import sys
from pathlib import Path

from torchq_build.libraries import build, core
from torchq_build.toolchain import Toolchain

ZIG = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos.14.0"]

if __name__ == "__main__":
    tools = Toolchain(Path("csrc"), "darwin", ZIG)
    library, folder = core(tools), tools.object_folder()
    build([library], folder, folder)
    print(f"Built {folder / library.file}")
