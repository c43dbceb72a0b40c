"""Sweeps that are described by a TOML file."""
