"""The `rescrl` command."""
