"""Optimality criteria. Each is one module that implements `criterion.Criterion`."""
