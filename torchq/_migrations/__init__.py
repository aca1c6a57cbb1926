"""Opens what earlier releases stored. Nothing here runs for a model or a file of today's."""

from torchq._migrations import pickles

pickles.register_old_paths()
