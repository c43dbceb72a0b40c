"""The GPU kernel's own source, run on the CPU, and the trial that it must pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import rescrl_jax as rc
from rescrl_jax.batching import switch
from rescrl_jax.cli.main import app
from rescrl_jax.linalg import reference, simplex
from rescrl_jax.linalg.fused import dispatch, trial
from rescrl_jax.linalg.fused.variant import Variant
from rescrl_jax.linalg.reference import Reference
from rescrl_jax.model.precision import on_device
from rescrl_jax.sweeps.programs import program_for
from structures import make

PROBLEM = make("panels", 0)


def swept(checkpoint=None):
    over, method = {"alpha": [0.1, 0.2]}, rc.ResOPGPD(0.05, 20)
    return rc.sweep(PROBLEM, rc.QuadraticCost(1), method, over=over, checkpoint=checkpoint)


def forget():
    for cached in (switch.kernel_setting, program_for):
        cached.cache_clear()
    trial.VERDICTS.clear()
    jax.clear_caches()


@pytest.fixture(scope="module")
def with_xla():
    return swept()


@pytest.fixture(autouse=True)
def _with_warp(with_xla, monkeypatch):
    monkeypatch.setenv("RESCRL_KERNELS", "warp")
    forget()
    yield
    monkeypatch.undo()
    forget()


@pytest.mark.parametrize(
    ("structure", "transpose", "dtype"),
    [(s, t, "float64") for s in ("panels", "band") for t in (False, True)]
    + [("panels", False, "float32"), ("band", True, "float32")],
)
def test_the_kernel_agrees_with_the_reference(structure, transpose, dtype):
    """Runs differ in their problem, policy and discount, or share all but the right-hand side."""
    random = np.random.default_rng(0)
    stacked = rc.stack([make(structure, seed) for seed in range(3)])
    policies = random.dirichlet(np.ones(stacked.num_actions), (3, stacked.num_states))
    inputs = stacked._transitions, policies, np.array([0.3, 0.9, 0.99])

    def solved(wrap, kernel, policy, discount, rhs):
        return wrap(kernel).solve(policy, discount, rhs, None, transpose)

    with jax.enable_x64(dtype == "float64"), dispatch.noting_kernels() as used:
        inputs, rhs = on_device((inputs, random.normal(size=(3, stacked.num_states, 2))))
        for own, axis in ((inputs, 0), (jax.tree.map(lambda leaf: leaf[2], inputs), None)):
            found, wanted = (
                jax.jit(jax.vmap(functools.partial(solved, wrap), (axis, axis, axis, 0)))(*own, rhs)
                for wrap in (lambda kernel: kernel, Reference)
            )
            assert_allclose(found, wanted, rtol=0, atol=1e-10 if dtype == "float64" else 1e-3)
    assert used == {"warp"}
    assert [verdict.reason for verdict in trial.VERDICTS.values()] == ["right"] * 2


def test_gradients_pass_through_it():
    policy = np.asarray(rc.first_policy(PROBLEM))
    with dispatch.noting_kernels() as used:
        gradient = jax.jit(jax.grad(lambda p: rc.evaluate_policy(PROBLEM, p).reward_value))(policy)
    visits = np.asarray(rc.occupancy_measure(PROBLEM, policy)).sum(axis=1, keepdims=True)
    assert_allclose(gradient, visits * rc.evaluate_policy(PROBLEM, policy).action_values[..., 0])
    assert used == {"warp"}


def timed(monkeypatch, ours, theirs):
    """As on a GPU, where speed decides."""
    times = iter([ours, theirs] * 100)
    monkeypatch.setattr(trial, "kernel_setting", lambda: "tuned")
    monkeypatch.setattr(trial, "seconds_of", lambda run: next(times))


@pytest.mark.filterwarnings("error:the Warp kernel")
@pytest.mark.parametrize(("seconds", "kernel"), [((1, 2), "warp"), ((2, 1), "xla")])
def test_a_kernel_that_is_right_runs_if_it_is_faster(
    seconds, kernel, with_xla, monkeypatch, tmp_path
):
    timed(monkeypatch, *seconds)
    results = swept(tmp_path)
    assert (results.kernel, swept(tmp_path).kernel, with_xla.kernel) == (kernel, kernel, "xla")
    xarray.testing.assert_allclose(results, with_xla, rtol=0, atol=1e-10)


def broken(variant, *arrays):
    raise RuntimeError("no such architecture")


def slightly_wrong(variant, *arrays, solve=trial.fused_solve):
    return solve(variant, *arrays).at[0, 0, -1].add(1e-6)


@pytest.mark.parametrize(("kernel", "cause"), [(broken, "no such"), (slightly_wrong, "off by")])
def test_a_kernel_that_fails_gives_one_warning_and_no_wrong_number(
    kernel, cause, with_xla, monkeypatch
):
    monkeypatch.setattr(trial, "fused_solve", kernel)
    with pytest.warns(UserWarning, match=f"failed its check.*{cause}") as warned:
        results = swept()
    assert (len(warned), results.kernel) == (1, "xla")
    xarray.testing.assert_allclose(results, with_xla, rtol=0, atol=1e-10)


def test_a_block_fits_shared_memory_or_the_kernel_is_not_tried():
    for width, states in ((0, 5), (0, 32), (1, 100), (10, 100), (25, 1000)):
        variant = Variant(states, 4, 3, width, 6, False, "float64")
        assert variant.fits
        assert 8 * variant.held * variant.threads <= 48 * 1024
    wide = Variant(1000, 4, 3, 40, 6, False, "float64")
    assert trial.verdict_on(wide, (1,), "cpu", None).reason == "too large for shared memory"


def test_the_gpus_projection_is_the_reference():
    random = np.random.default_rng(0)
    points, mask = random.normal(size=(50, 5)) * 3, random.random((50, 5)) < [1, 1, 0.5, 0.5, 0.5]
    found = simplex._project_at_once(jnp.asarray(points)[..., None], mask[..., None])[..., 0]
    assert_allclose(found, reference.project(points, mask), atol=1e-14)


def test_the_doctor_checks_and_times_the_kernels(monkeypatch):
    output = CliRunner().invoke(app, ["doctor", "--runs", "2"], catch_exceptions=False).output
    assert (output.count("passed"), output.count("(warp)"), output.count("as fast as XLA")) == (
        6,
        4,
        4,
    )
    monkeypatch.setattr(Reference, "solve", lambda self, policy, discount, rhs, *_: rhs)
    result = CliRunner().invoke(app, ["doctor", "--runs", "2"])
    assert (result.exit_code, result.output.count("FAILED")) == (1, 6)
