"""Whole models: quantizing them in place, reporting on them, saving and loading."""
