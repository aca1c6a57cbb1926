# Builds and tests the wheels, and keeps them with the run. It publishes nothing.
name: Wheels

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: wheels-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    strategy:
      fail-fast: false
      matrix:
        # These are the images that torch is built in, so a wheel runs wherever torch's does.
        include:
          - name: x86_64
            runner: ubuntu-24.04
            image: pytorch/manylinux2_28-builder:cpu
            cuda: "0"
          - name: x86_64-cuda
            runner: ubuntu-24.04
            image: pytorch/manylinux2_28-builder:cuda13.0
            cuda: "1"
          - name: aarch64
            runner: ubuntu-24.04-arm
            image: pytorch/manylinux2_28_aarch64-builder:cpu-aarch64
            cuda: "0"
    name: linux-${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.image }}
    timeout-minutes: 180
    env:
      TORCHQ_CUDA: ${{ matrix.cuda }}
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install the tools
        run: |
          /opt/python/cp312-cp312/bin/python -m venv build/tools
          build/tools/bin/pip install setuptools ninja build auditwheel patchelf
          echo "$PWD/build/tools/bin" >> "$GITHUB_PATH"
      - name: Install torch, which chooses nvcc's flags
        if: matrix.cuda == '1'
        run: pip install torch
      - name: Build
        run: |
          for minor in 10 11 12 13 14 15; do
            pythons="$pythons /opt/python/cp3$minor-cp3$minor/bin/python"
          done
          make wheel PYTHON=python PYTHONS="$pythons"
      # The runners have no GPU, so this runs only the CUDA wheel's CPU kernels.
      - name: Test
        run: |
          make test-wheel PYTHON=/opt/python/cp310-cp310/bin/python TORCHES=2.11.0
          make test-wheel PYTHON=/opt/python/cp312-cp312/bin/python TORCHES=2.14.1
          make test-wheel PYTHON=/opt/python/cp315-cp315/bin/python TORCHES=2.16.0
      - uses: actions/upload-artifact@v5
        with:
          name: linux-${{ matrix.name }}
          path: dist/*.whl
          if-no-files-found: error

  macos:
    name: macos-arm64
    runs-on: macos-15
    timeout-minutes: 180
    env:
      MACOSX_DEPLOYMENT_TARGET: "14.0"
      # Python's own installer is universal, and would give its tag to the wheel.
      _PYTHON_HOST_PLATFORM: macosx-14.0-arm64
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.10
            3.11
            3.12
            3.13
            3.14
            3.15
      - name: Install the tools
        run: python3.12 -m pip install setuptools ninja build
      - name: Build
        run: make wheel PYTHON=python3.12 PYTHONS="$(echo python3.{10..15})"
      - name: Test
        run: |
          make test-wheel PYTHON=python3.10 TORCHES=2.11.0
          make test-wheel PYTHON=python3.12 TORCHES=2.14.1
          make test-wheel PYTHON=python3.15 TORCHES=2.16.0
      - uses: actions/upload-artifact@v5
        with:
          name: macos-arm64
          path: dist/*.whl
          if-no-files-found: error
