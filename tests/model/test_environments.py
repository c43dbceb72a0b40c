"""Problems with no table: their checks, their estimates, and what a run on one gives back."""

import dataclasses
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rescrl_jax as rc
from workshop import COST, HORIZON, KEY, step, workshop


class State(NamedTuple):
    parameters: dict
    relaxation: jax.Array
    multiplier: jax.Array
    key: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CoinPD:
    """A user's own method, for the workshop. Its policy is the chance of working."""

    step_size: float = 0.05
    steps: int = field(default=200, metadata={"static": True})

    def init(self, problem, cost, key):
        zeros = jnp.zeros_like(problem.thresholds)
        return State({"chance": jnp.zeros(())}, zeros, zeros, key)

    def act(self, parameters, key, observation, step):
        return jax.random.bernoulli(key, parameters["chance"]).astype(int)

    def step(self, problem, cost, state):
        key, episodes = jax.random.split(state.key)
        found = problem.evaluate(lambda *seen: self.act(state.parameters, *seen), episodes, 256)
        miss = state.relaxation - found.slack
        multiplier = jnp.maximum(state.multiplier + 4 * self.step_size * miss, 0)
        chance = state.parameters["chance"] + self.step_size * (1 - multiplier[0] - miss[0])
        relaxation = cost.prox(state.relaxation - multiplier, 1.0)
        return State({"chance": jnp.clip(chance, 0, 1)}, relaxation, multiplier, key)


OVER = {"alpha": [0.25, 0.5], "seed": [0, 1]}


@pytest.fixture(scope="module")
def swept():
    with jax.enable_x64(False):
        return rc.sweep(workshop(), COST, CoinPD(), over=OVER, record_every=50)


def test_a_users_own_method_finds_the_closed_form(swept):
    # The heat h maximises h − α(h − 1)², so h = 1 + 1/2α.
    heat = swept.constraint_values.sel(constraint="heat")
    assert (abs(heat - 1 - 1 / (2 * swept.alpha)) < 0.2).all()
    assert_allclose(swept.objective, heat - swept.alpha * (heat - 1) ** 2, rtol=1e-5)
    assert_allclose(swept.relaxation.squeeze(), 1 - heat, rtol=1e-5)
    assert (swept.status == "FEASIBLE").all()
    assert swept.gap.isnull().all()
    assert not swept.is_optimal.any()
    assert swept.objective.dtype == np.float32
    assert list(swept.step) == [50, 100, 150, 200]
    assert "policy" not in swept


def test_estimates_are_a_binomials_mean_and_standard_error():
    def coin(key, observation, step):
        return jax.random.bernoulli(key, 0.3).astype(int)

    found = workshop().evaluate(coin, KEY, 4096)
    error = np.sqrt(HORIZON * 0.3 * 0.7 / 4096)
    assert_allclose([found.reward_error, *found.constraint_errors], error, rtol=0.05)
    assert_allclose([found.reward_value, *found.constraint_values], 1.2, atol=3 * error)
    assert_allclose(found.slack, 1 - found.constraint_values)


def test_nothing_counts_after_an_episode_has_ended():
    def fragile(key, state, action):
        observation, after, signals, _ = step(key, state, action)
        signals["heat"] = jnp.where(state >= 2, jnp.nan, signals["heat"])
        return observation, after, signals, after >= 2

    found = workshop(fragile, horizon=50).evaluate(lambda *_: 1, KEY, 2)
    assert (found.reward_value, *found.constraint_values) == (2, 2)


def test_what_was_learnt_comes_back_and_is_stored(swept, tmp_path):
    rc.save_results(swept, tmp_path / "results.nc")
    loaded = rc.load_results(tmp_path / "results.nc")
    assert loaded.identical(swept)
    run = loaded.sel(alpha=0.5, seed=1)
    again = workshop().evaluate(rc.actor(run, CoinPD()), KEY, 4096)
    assert_allclose(again.reward_value, run.reward_value, atol=4 * float(run.reward_error))
    with pytest.raises(ValueError, match="Pass the algorithm too"):
        rc.actor(run)
    with pytest.raises(ValueError, match="one run of a sweep"):
        rc.actor(loaded, CoinPD())


def test_a_run_alone_is_the_run_in_a_sweep(swept):
    with jax.enable_x64(False):
        alone = rc.solve(workshop(), COST, CoinPD(), key=jax.random.key(1))
    run = swept.sel(alpha=0.5, seed=1)
    assert_allclose(alone.objective, run.objective, rtol=1e-5)
    assert_allclose(alone.parameters["chance"], run.parameters[0], rtol=1e-5)
    assert "FEASIBLE" in str(alone)


def test_a_report_and_the_plots_give_the_estimates(swept):
    text = str(rc.report(workshop(), swept.sel(alpha=0.5, seed=0)))
    assert all(part in text for part in ("heat", "±", "2,048 fresh episodes", "no certificate"))
    assert rc.plots.plot_sweep(swept).has_data()
    assert rc.plots.plot_convergence(swept).has_data()
    assert rc.plots.plot_tradeoff(swept).has_data()


def test_a_checkpoint_resumes_and_knows_the_users_code(swept, tmp_path):
    options = {"over": OVER, "record_every": 50, "checkpoint": tmp_path, "dtype": "float32"}
    rc.sweep(workshop(), COST, CoinPD(), **options)
    seen = []
    again = rc.sweep(
        workshop(), COST, CoinPD(), progress=lambda done, runs: seen.append(done / runs), **options
    )
    assert seen[0] == 1
    assert again.equals(swept)
    with pytest.raises(ValueError, match="checkpoint"):
        rc.sweep(workshop(lambda k, s, a: step(k, s, 1 - a)), COST, CoinPD(), **options)


def test_a_threshold_is_an_axis_and_a_sweep_goes_on_under_another(swept):
    over = OVER | {"threshold.heat": [0.0, 1.0]}
    later = rc.sweep(workshop(), COST, CoinPD(), over=over, record_every=50, start=swept)
    heat = later.constraint_values.sel(constraint="heat")
    assert (abs(heat - later["threshold.heat"] - 1 / (2 * later.alpha)) < 0.25).all()
    assert list(later.step) == list(range(50, 401, 50))
    unmoved = rc.sweep(workshop(), COST, CoinPD(0.0), over=OVER, record_every=50, start=swept)
    assert_allclose(unmoved.parameters, swept.parameters)


def test_a_missed_hard_limit_is_not_feasible():
    task = workshop(constraints={"heat": rc.at_least("heat", 5, hard=True)})
    found = rc.solve(task, None, CoinPD(steps=1))
    assert found.status == rc.Status.NOT_CONVERGED
    assert_allclose(found.violation, 5 - found.constraint_values[0])


def test_a_nan_gets_a_status_that_names_its_signal():
    def broken(key, state, action):
        observation, after, signals, ended = step(key, state, action)
        return observation, after, signals | {"heat": jnp.log(state - 1)}, ended

    found = rc.solve(workshop(broken), COST, CoinPD(steps=1))
    assert found.status == rc.Status.NONFINITE
    assert "heat became NaN" in str(rc.report(workshop(broken), found))
    with pytest.raises(ValueError, match="there is no policy"):
        rc.actor(found, CoinPD())


RATE = {"heat": rc.at_most("heat", 0.25, per_step=True)}


def test_a_rate_is_a_total_over_the_horizon():
    assert workshop(constraints=RATE).evaluate(lambda *_: 1, KEY, 2).slack == 1 - HORIZON


def ending_early(key, state, action):
    return *step(key, state, action)[:3], state > 1


def changed(position, value):
    def wrong(*arguments):
        parts = list(step(*arguments))
        parts[position] = value
        return parts

    return wrong


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": lambda *given: step(*given)[:3]}, "must return 4 values"),
        ({"step": changed(0, {"level": jnp.zeros(3), "lamp": True})}, r"level.*shape \(3,\)"),
        ({"step": changed(1, (0.0, 0.0))}, "the state from `step`"),
        ({"step": changed(2, 1.0)}, "must be a dict"),
        ({"step": changed(2, {"reward": 1.0})}, "'heat'"),
        ({"step": changed(2, {"heat": 1.0})}, "'reward'"),
        ({"step": changed(2, {"reward": jnp.ones(2), "heat": 1})}, "must be one number"),
        ({"step": changed(3, jnp.zeros(2, bool))}, "terminated has shape"),
        ({"actions": 0}, "actions"),
        ({"actions": ([1.0], [0.0])}, "under their high"),
        ({"actions": [0, 1]}, "give 2 for two actions"),
        ({"step": ending_early, "constraints": RATE}, "episodes may end early"),
        ({"horizon": 0}, "horizon"),
        ({"constraints": {"heat": rc.at_most(np.ones(2), 1)}}, "must name a signal"),
    ],
)
def test_a_wrong_environment_is_refused_at_once(changes, message):
    with pytest.raises(ValueError, match=message):
        workshop(**changes)


@pytest.mark.parametrize(
    "call",
    [
        lambda task: rc.solve(task, COST),
        lambda task: rc.sweep(task, COST, rc.ResOPGPD(0.1, 10)),
        lambda task: rc.solve(task, COST, rc.Online(rc.ResOPGPD(0.1, 10))),
        lambda task: rc.solve(task, COST, CoinPD(), average=True),
        lambda task: rc.sweep(task, COST, CoinPD(), stop_early=True),
        lambda task: rc.evaluate_policy(task, np.ones((1, 2)) / 2),
        lambda task: rc.save_problem(task, "never.npz"),
        lambda task: rc.stack([task]),
        lambda task: rc.chance_limit(task, "heat"),
        lambda task: rc.primal_value(task, [0.0]),
        lambda task: rc.regrets(task, COST, CoinPD()),
        rc.attainable_range,
        rc.conflicts,
        rc.first_policy,
    ],
)
def test_what_needs_a_table_says_so(call):
    with pytest.raises(ValueError, match="needs a tabular MDP"):
        call(workshop())


def test_a_table_is_an_actor_too():
    problem = rc.problems.three_locations()
    solution = rc.solve(problem, rc.QuadraticCost(0.1))
    act = jax.vmap(rc.actor(solution), (0, None, None))
    shares = [act(jax.random.split(KEY, 4000), state, 0).mean(dtype=float) for state in range(3)]
    assert_allclose(shares, solution.policy[:, 1], atol=0.03)


def test_a_parametric_run_gives_back_its_weights():
    method = rc.ParametricPD(0.1, 20)
    solution = rc.solve(rc.problems.three_locations(), COST, method)
    (logits,) = jax.tree.leaves(solution.parameters)
    assert_allclose(jax.nn.softmax(logits), solution.policy)
    resumed = dataclasses.replace(method, steps=0)
    later = rc.solve(rc.problems.three_locations(), COST, resumed, start=solution)
    assert_allclose(jax.nn.softmax(later.parameters), solution.policy)
