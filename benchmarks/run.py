"""Print the figures in docs/benchmarks.md, on whatever device JAX finds. Linux only.

python benchmarks/run.py [NAME ...]
"""

import argparse
import importlib
import os
import sys
from pathlib import Path

import jax

import common

NAMES = "first_answer engines speed profile_step exact honesty sparse scale precision".split()
NAMES += ["reading", "adoption", "promises", "research", "learning", "paper", "ordinary"]
NAMES += ["environments", "statuses", "derivatives", "adaptive", "safe_tasks", "shared_network"]
ON_REQUEST = ["launches", "velocity"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES + ON_REQUEST)}")
    names = parser.parse_args().names
    if names == ["launches"]:  # which loads the GPU's compiler, with or without a driver
        os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
        jax.config.update("jax_platforms", "cpu")
    names = names or NAMES
    if unknown := set(names) - {*NAMES, *ON_REQUEST}:
        parser.error(f"unknown benchmark {unknown.pop()!r}")
    # The outside solver's formulation is the one that the tests check against.
    sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
    jax.config.update("jax_enable_x64", True)
    print(common.machine())
    for name in names:
        importlib.import_module(name).main()
