"""`rescrl paper`, with an empty compilation cache and then a full one."""

import os
import subprocess
import sys
import tempfile

from common import seconds, table


def main():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "rescrl_jax", "paper", "--out", folder, "--overwrite"]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}

        def draw():
            subprocess.run(command, env=environment, check=True, capture_output=True)

        times = [f"{seconds(draw):.0f}" for _ in range(2)]
    table("All 25 figures: seconds", ["first time", "with the compilation cache"], [times])
