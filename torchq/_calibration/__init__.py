"""Chooses weights' codes and inputs' scales, from data where there is some."""
