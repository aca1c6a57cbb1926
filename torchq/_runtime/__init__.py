"""Lowers graphs to the engine's programs, and runs them in the place of a module's own code."""
