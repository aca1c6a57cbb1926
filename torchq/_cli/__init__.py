"""The `torchq` command."""
