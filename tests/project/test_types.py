"""Users' type checkers accept the README's scripts, and an algorithm that has public types."""

import subprocess
import sys

import pytest

from manual import ROOT, blocks

OWN_ALGORITHM = """
from dataclasses import dataclass
from typing import NamedTuple

from jax import Array


class State(NamedTuple):
    policy: Array
    relaxation: Array
    multiplier: Array


@dataclass(frozen=True)
class Mine:
    steps: int

    def init(self, problem: rc.CMDP, cost: rc.ScaledCost, key: Array | None) -> State:
        return State(rc.first_policy(problem, key), 0 * problem.thresholds, 0 * problem.thresholds)

    def step(self, problem: rc.CMDP, cost: rc.ScaledCost, state: State) -> State:
        return state._replace(relaxation=cost.prox(state.relaxation, 0.1))


mine: rc.Algorithm[rc.CMDP, State] = Mine(3)
baselines = [rc.baselines.CRPO(0.1, 5), rc.ResPGPD(0.1, 5, multiplier_step_size={"left": 1.0})]
rc.sweep(problem, [rc.LinearCost(1), rc.NoRelaxation()], [Mine(3), rc.Deterministic(), *baselines])
print(rc.solve(problem, None, Mine(3)).status.advice)
rc.solve(problem, None, rc.ResOPGPD("large", 10))
"""


@pytest.mark.slow
def test_the_readme_and_a_users_algorithm_type_check(tmp_path, monkeypatch):
    script = tmp_path / "script.py"
    script.write_text("".join(blocks(ROOT / "README.md", "python")) + OWN_ALGORITHM)
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    flags = [
        "--config-file=",
        "--follow-imports=silent",
        f"--cache-dir={ROOT / '.mypy_cache/users'}",
    ]
    # In a process of its own, as the collector is slow on the heap that other tests leave.
    command = [sys.executable, "-m", "mypy", *flags, str(script)]
    printed = subprocess.run(command, capture_output=True, text=True).stdout
    errors = [line for line in printed.splitlines() if "error:" in line]
    assert len(errors) == 1, errors
    assert 'incompatible type "str"' in errors[0]
