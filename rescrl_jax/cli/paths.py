"""For `rescrl doctor`: the code path that a sweep uses, and what prevents a single GPU kernel."""

import threading
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from rescrl_jax.batching.switch import is_tuned
from rescrl_jax.cli.terminal import say, show_table
from rescrl_jax.codegen import trial
from rescrl_jax.core.protocol import name_of
from rescrl_jax.core.recording import RunOptions
from rescrl_jax.sweeps.grid import Grid
from rescrl_jax.sweeps.jobs import make_jobs
from rescrl_jax.sweeps.plans import Hardware, Work, plan_work, program_of
from rescrl_jax.sweeps.signature import Signature, shared_inputs
from rescrl_jax.sweeps.sweep import runner_for


def show_paths(arguments: Mapping[str, Any]) -> None:
    """`arguments` are those of `sweep`. Kernels are tested as in a real sweep."""
    given = arguments.get
    dtype = np.dtype(arguments.get("dtype", "float64"))
    with jax.enable_x64(dtype == np.float64):
        jobs = make_jobs(
            Grid.of(given("problem"), given("cost"), given("algorithm"), given("over"))
        )
        options = RunOptions(
            **{name: arguments[name] for name in RunOptions._fields if name in arguments}
        ).checked()
        plan = plan_work(jobs, options, dtype, Hardware.of(given("devices")), given("batch_size"))
        distinct = {program_of(work.job): work for work in plan}.values()
        rows = dict.fromkeys((*_label(work), *_path(work)) for work in distinct)
    say(f"Code paths for a sweep in {dtype}:")
    show_table(["method", "transitions", "device", "path", "runs in one GPU launch?"], rows)


def _label(work: Work) -> tuple[str, ...]:
    job = work.job
    transitions = f"{job.kind}, {job.footprint.kind}"
    return name_of(job.algorithm), transitions, "GPU" if work.on_gpu else "CPU"


def _path(work: Work) -> tuple[str, str]:
    job = work.job
    path = "xla" if is_tuned() else "reference"
    if work.new_solver or trial.is_available(work.devices[0].platform):
        path = runner_for(work, lambda runs: None, threading.Event()).kernel
    if not job.method.steps:
        return path, "it is not iterative"
    shared = shared_inputs(job, work.dtype)
    signature = Signature.of(job, shared, work.recording, work.width, work.dtype, work.devices)
    obstacle = signature.obstacle()
    return path, f"no, because of {obstacle}" if obstacle else "yes"
