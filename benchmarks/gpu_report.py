"""Check every path on this machine's GPU, and time the paper's sweeps beside plain JAX.

It ends within 8 minutes, and writes its report after every case. `--emulate` runs a tiny version
on emulated warps.
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share the GPU

import jax  # noqa: E402

from common import cores, machine  # noqa: E402
from gpu_cases import FIRST_STEPS, PROBLEMS  # noqa: E402

SECONDS = 450
DTYPES, RUNS = ("float64", "float32"), (4096, 65_536, 11, 256)  # the most informative first
PATHS = ("generated", "warp", "xla", "reference")


class Report:
    def __init__(self, path, is_emulated):
        self.path, self.is_emulated, self.header = path, is_emulated, machine()
        self.found = {}  # by case
        self.deadline = time.monotonic() + SECONDS
        self._card = threading.Lock()

    def run_together(self, cases):
        """They compile at once. Then each is timed alone on the GPU."""
        compiled = threading.Barrier(len(cases))
        with ThreadPoolExecutor(len(cases)) as pool:
            list(pool.map(lambda case: self._run(case, compiled), cases))

    def _run(self, case, compiled):
        with self._started(*case) as (process, errors):
            began = time.monotonic()
            process.stdout.readline()
            first = time.monotonic() - began
            compiled.wait()
            with self._card:
                output, _ = process.communicate("\n")
                errors.seek(0)
                said = errors.read().strip()
                if process.returncode == 0:
                    self.found[case] = json.loads(output) | {"first": first, "said": said}
                elif time.monotonic() < self.deadline:
                    self.found[case] = {"said": said or f"it ended with {process.returncode}"}
                self.write()

    @contextlib.contextmanager
    def _started(self, function, path, name, dtype, runs):
        arguments = {"name": name, "dtype": dtype}
        if runs:
            arguments |= {"runs": runs, "most_steps": FIRST_STEPS if self.is_emulated else 10**5}
        script = Path(__file__).with_name("gpu_cases.py")
        command = [sys.executable, script, function, json.dumps(arguments)]
        settings = os.environ | {"RESCRL_KERNELS": path, "JAX_ENABLE_COMPILATION_CACHE": "false"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            tempfile.TemporaryFile("w+") as errors,
            subprocess.Popen(command, env=settings, stderr=errors, **pipes) as process,
        ):
            (timer := threading.Timer(self.deadline - time.monotonic(), process.kill)).start()
            try:
                yield process, errors
            finally:
                timer.cancel()

    def check_rows(self):
        for (function, path, name, dtype, _), found in self.found.items():
            if function == "check":
                # Three states need no kernel for a solve.
                wanted = "xla" if (path, name) == ("warp", "three_locations") else path
                is_right = found.get("is_right") and found["kernel"] == wanted
                cells = found.get("kernel", ""), f"{found.get('error', float('nan')):.0e}"
                yield path, name, dtype, *cells, "passed" if is_right else "FAILED"

    def timing_rows(self):
        for (function, _, *case), ours in sorted(self.found.items()):
            if function == "ours":
                plain = self.found.get(("plain", "tuned", *case), {})
                both = [found.get("nanoseconds") for found in (ours, plain)]
                yield (
                    *case,
                    ours.get("kernel", "FAILED"),
                    *(
                        f"{found['first']:.1f}" if "first" in found else ""
                        for found in (ours, plain)
                    ),
                    *(f"{each:,.2f}" if each else "" for each in both),
                    f"{both[1] / both[0]:.1f}×" if all(both) else "",
                )

    def write(self, ending="The report is still running."):
        lines = ["# GPU report", "", self.header.replace("×", "x"), ""]
        lines += ["Kernels are emulated, so the timings are meaningless.", ""] * self.is_emulated
        header = "path, problem, precision, ran as, error against a NumPy loop, verdict"
        lines += markdown("Checks", header, self.check_rows())
        header = "problem, precision, runs, ran as, new process (s), plain JAX (s), "
        header += "warm (ns for a step of a run), plain JAX (ns), faster by"
        lines += markdown("ResOPG-PD", header, self.timing_rows())
        lines += [
            f"A new process has no cache, takes {FIRST_STEPS} steps, and starts beside others."
        ]
        for case, found in self.found.items():
            if found["said"]:
                lines += ["", f"## Messages from {case}", "", "```", found["said"], "```"]
        scratch = self.path.with_name(f".{self.path.name}.partial")
        scratch.write_text("\n".join([*lines, "", ending, ""]))
        scratch.replace(self.path)


def markdown(title, header, rows):
    names = header.split(", ")
    table = (f"| {' | '.join(map(str, row))} |" for row in (names, ["---"] * len(names), *rows))
    return [f"## {title}", "", *table, ""]


def cases(is_emulated):
    """(function, RESCRL_KERNELS, problem, precision, runs), the most informative first."""
    names = list(PROBLEMS)[:1] if is_emulated else PROBLEMS
    paths, sizes = (("generated", "xla"), [11]) if is_emulated else (PATHS, RUNS)
    checks = [("check", *case, 0) for case in itertools.product(paths, names, DTYPES)]
    ours = "ours", "generated" if is_emulated else "tuned"
    timings = [
        (*contender, name, dtype, runs)
        for runs, dtype, name in itertools.product(sizes, DTYPES, names)
        for contender in (ours, ("plain", "tuned"))
    ]
    first = len(names) * len(DTYPES)  # cases of one path
    return checks[:first] + timings[: 2 * first] + checks[first:] + timings[2 * first :]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--emulate", action="store_true")
    flags = parser.parse_args()
    if jax.default_backend() == "cpu" and not flags.emulate:
        print("JAX has found no GPU, so there is no report. `rescrl doctor` says what to install.")
        return 0
    report, waiting = Report(flags.out, flags.emulate), cases(flags.emulate)
    report.write()
    count, at_once = len(waiting), min(12, max(2, 3 * cores() // 4))
    while waiting and time.monotonic() < report.deadline:
        report.run_together(waiting[:at_once])
        del waiting[:at_once]
        print(f"{len(report.found)} of {count} cases", flush=True)
    report.write(f"{len(report.found)} of {count} cases ended within {SECONDS} s.")
    print(f"Wrote {flags.out}")
    return int(any("FAILED" in row for row in (*report.check_rows(), *report.timing_rows())))


if __name__ == "__main__":
    sys.exit(main())
