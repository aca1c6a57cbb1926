"""Compiles torchq's native libraries, for setup.py and for ``python -m torchq_build``.

It is apart from torchq because it must run where torchq can't yet be imported.
"""
