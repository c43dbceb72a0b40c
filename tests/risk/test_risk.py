"""Limits on chances, and distributions, against a walk through every history."""

import collections
import functools
import math

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import rescrl_jax as rc

STEPS = 3


def seeded(seed, least):
    """Outcomes by (state, action). One successor is reached twice, with different amounts."""
    random = np.random.default_rng(seed)

    @functools.cache
    def outcomes(state, action):
        after, chances = random.integers(3, size=2).tolist(), random.dirichlet([1, 1, 1])
        amounts = zip(chances, [after[0], *after], random.integers(least, 4, 3), strict=True)
        return [(p, s, {"reward": random.uniform(), "spend": x}) for p, s, x in amounts]

    return outcomes


def walk(outcomes, choose, state=0, used=0, step=0, chance=1.0):
    if step == STEPS:
        yield used, chance
        return
    for action, share in choose(step, state, used):
        for p, after, earned in outcomes(state, action) if share else ():
            yield from walk(
                outcomes, choose, after, used + earned["spend"], step + 1, chance * share * p
            )


def summed(pairs):
    totals = collections.Counter()
    for total, chance in pairs:
        totals[total] += chance
    return dict(sorted(totals.items()))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("least", "limit"), [(0, "spend<=4"), (0, "spend>=4"), (-2, "spend<=1")])
def test_a_horizon_equals_enumeration(seed, least, limit):
    outcomes, bound, sign = seeded(seed, least), int(limit[7:]), 1 if "<" in limit else -1
    base = rc.CMDP.from_function(outcomes, 0, [0, 1], horizon=STEPS, constraints=[limit])
    found = rc.distribution(base, np.full((base.num_states, 2), 0.5), "spend")
    wanted = summed(walk(outcomes, lambda *_: [(0, 0.5), (1, 0.5)]))
    assert found.to_dict() == pytest.approx(wanted)

    @functools.cache
    def best(state=0, used=0, step=0):
        """Over all policies that know their history, when breaking the limit costs 2."""
        if step == STEPS:
            return -2.0 * (sign * (used - bound) > 0)
        return max(
            sum(
                p * (x["reward"] + best(s, used + x["spend"], step + 1))
                for p, s, x in outcomes(state, a)
            )
            for a in (0, 1)
        )

    problem = rc.chance_limit(base, "spend", 0)
    solution = rc.solve(problem, rc.LinearCost(2))
    assert_allclose(solution.objective, best())
    chances = rc.distribution(problem, solution, "spend")
    assert_allclose(
        [chances.sum(), chances.attrs["broken"]], [1, *solution.constraint_values], atol=1e-12
    )
    assert {"step", "state", "used"} <= set(rc.report(problem, solution).policy)


def tries(state, action):
    """The slow way takes a geometric number of days, and passes through a step that takes none."""
    if action == "pay":
        yield 1, "done", {"reward": -10, "days": 1}
    else:
        yield 0.25, "done", {"days": 1}
        yield 0.25, state, {"days": 1}
        yield 0.5, state, {}


def waiting(limit):
    return rc.CMDP.from_function(
        tries, "start", ["wait", "pay"], discount=1, terminal="done", constraints=[limit]
    )


def test_an_episode_has_its_closed_form():
    base = waiting("days<=3")
    found = rc.distribution(base, [[1, 0], [1, 0]], "days")
    assert_allclose(found[:30], 0.5 ** np.arange(1, 31))
    assert_allclose(found.attrs["broken"], 1 / 8)
    # It pays on the third day, just often enough: 1/4 of episodes get that far.
    solution = rc.solve(problem := rc.chance_limit(base, "days", 0.05))
    assert_allclose([solution.reward_value, *solution.constraint_values], [-10 * 0.15, 0.05])
    assert_allclose(rc.distribution(problem, solution, "days").attrs["broken"], 0.05)
    assert_allclose(rc.distribution(problem, solution, "reward"), [0.15, 0.85])
    assert "probability" in str(rc.report(problem, solution))
    ax = rc.plots.plot_distribution(found)
    assert "violation: 12.5%" in [text.get_text() for text in ax.get_legend().texts]


def test_a_limit_that_starts_broken_counts_its_chance():
    solution = rc.solve(rc.chance_limit(waiting("days>=3"), "days", 1))
    assert_allclose([solution.reward_value, *solution.constraint_values], [0, 0.75], atol=1e-12)


def test_an_episode_with_both_signs():
    def gamble(state, action):
        yield from (
            (0.5, "done", {}),
            (0.25, state, {"reward": 0, "loss": 1}),
            (0.25, state, {"loss": -1}),
        )

    base = rc.CMDP.from_function(
        gamble, 0, [0], discount=1, terminal="done", constraints=["loss<=0"]
    )
    found, ratio = rc.distribution(base, [[1], [1]], "loss"), 2 - math.sqrt(3)
    assert_allclose(found.loc[-3:3], ratio ** abs(np.arange(-3, 4)) / math.sqrt(3))
    problem = rc.chance_limit(base, "loss", 1)
    assert_allclose(rc.solve(problem).constraint_values, found.attrs["broken"])


def test_data_by_step_final_values_and_a_second_limit_carry_over():
    random = np.random.default_rng(0)
    moves = [random.dirichlet([1, 1], (2, 2)) for _ in range(2)]
    spend, wear = random.integers(3, size=(2, 2, 2, 2))
    limits = {"spend": rc.at_most(rc.by_step(spend), 2, final=[0, 1]), "wear": rc.at_most(wear, 1)}
    base = rc.CMDP.from_arrays(
        rc.by_step(moves), [1, 0], constraints=limits, horizon=2, final_reward=[0, 3]
    )
    problem = rc.chance_limit(rc.chance_limit(base, "spend"), "wear")
    values = rc.evaluate_policy(problem, rc.first_policy(problem))
    wanted = [rc.distribution(base, rc.first_policy(base), name) for name in limits]
    assert_allclose(values.constraint_values, [own.attrs["broken"] for own in wanted])
    plain = rc.evaluate_policy(base, rc.first_policy(base))
    assert_allclose(values.reward_value, plain.reward_value)
    assert_allclose([own @ own.index for own in wanted], plain.constraint_values)


def repeated(amounts, limit, **criterion):
    """One of these amounts at each step, all equally likely. An episode lasts 100 on average."""

    def outcomes(state, action):
        for amount in amounts:
            yield 0.99 / len(amounts), state, {"reward": 0, "load": amount}
            yield 0.01 / len(amounts), state if "horizon" in criterion else 1, {"load": amount}

    problem = rc.CMDP.from_function(outcomes, 0, [0], constraints=[limit], **criterion)
    return problem, rc.first_policy(problem)


@pytest.mark.parametrize("size", [0.1, np.float32(0.1), 1 / 3, 2.5e-9, 3e9, math.pi])
def test_the_unit_is_found_from_the_signal(size):
    amounts = [float(2 * size), float(3 * size)]
    found = rc.distribution(*repeated(amounts, f"load<={11 * size}", horizon=4), "load")
    assert_allclose(found.index, size * np.arange(8, 13), rtol=1e-7)
    assert_allclose(found, scipy.stats.binom.pmf(range(5), 4, 0.5))
    assert_allclose(found.attrs["broken"], 1 / 16)


def test_four_tenths_are_under_a_half():
    found = rc.distribution(*repeated([0.1], "load<=0.5", horizon=4), "load")
    assert (list(found.index), found.attrs["broken"]) == ([0.4], 0)


def test_money_is_counted_to_the_cent():
    found = rc.distribution(*repeated([12345.67, 8901.23], "load<=1", horizon=2), "load")
    assert list(found.index) == [17802.46, 21246.9, 24691.34]


def test_with_no_exact_unit_one_must_be_given():
    with pytest.raises(ValueError, match="not multiples of any one unit.*unit=0.01"):
        rc.distribution(*repeated([1, math.sqrt(2)], "load<=1", horizon=2), "load")


@pytest.mark.parametrize("amounts", [(-1, 1), (-2, 3), (-1, 0), (-1000, 1000)])
def test_a_long_episode_is_a_geometric_mixture_of_binomials(amounts):
    found = rc.distribution(*repeated(amounts, "load<=0", discount=1, terminal=1), "load")
    (low, high), lengths = amounts, np.arange(1, 4000)[:, None]
    highs = (found.index.to_numpy() - low * lengths) / (high - low)
    wanted = scipy.stats.geom.pmf(lengths, 0.01) * scipy.stats.binom.pmf(highs, lengths, 0.5)
    assert_allclose(found, wanted.sum(axis=0), atol=1e-13)
    assert_allclose(found.sum(), 1, rtol=1e-11)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_corridor_takes_a_negative_binomial_time(sign):
    def corridor(place, action):
        yield 0.8, place + 1, {"reward": 0}
        yield 0.2, place, {"reward": sign}

    problem = rc.CMDP.from_function(corridor, 0, [0], discount=1, terminal=40)
    found = rc.distribution(problem, rc.first_policy(problem), "reward")
    assert_allclose(found, scipy.stats.nbinom.pmf(sign * found.index, 40, 0.8))
    assert_allclose(found.sum(), 1)


def test_a_walk_over_many_states_has_the_totals_of_a_walk_over_one():
    def ring(place, action, places):
        for amount in (-1, 0, 2):
            yield 0.25, (place + amount) % places, {"reward": amount}
        yield 0.25, "done", {"reward": 1}

    found = []
    for places in (1, 200):
        outcomes = functools.partial(ring, places=places)
        problem = rc.CMDP.from_function(outcomes, 0, [0], discount=1, terminal="done")
        found.append(rc.distribution(problem, rc.first_policy(problem), "reward").loc[-20:40])
    assert_allclose(*found, atol=1e-13)
    assert_allclose(found[1] @ found[1].index, 2, rtol=1e-4)


def test_a_policy_that_is_all_nan_points_to_the_mixture():
    with pytest.raises(ValueError, match="solution.mixture"):
        rc.distribution(waiting("days<=3"), np.full((2, 2), np.nan), "days")


def test_rounding_is_against_the_user_and_says_so():
    with pytest.warns(UserWarning, match="rounded pessimistically, by up to 1"):
        found = rc.distribution(waiting("days<=3"), [[0, 1], [1, 0]], "days", unit=2)
    assert found.to_dict() == {2: 1}


def test_what_cannot_be_counted_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="a discount below 1, and a discounted total"):
        rc.chance_limit(rc.problems.three_locations(), "S1")
    with pytest.raises(ValueError, match="Did you mean 'days'"):
        rc.chance_limit(waiting("days<=3"), "day")
    monkeypatch.setenv("RESCRL_MEMORY_GB", "0.001")
    with pytest.raises(ValueError, match="It would fit with unit=0.01"):
        rc.chance_limit(waiting("days<=3"), "days", unit=1e-6)
    assert rc.chance_limit(waiting("days<=3"), "days", unit=0.01).num_states == 9


@pytest.mark.parametrize(("limit", "chance"), [(0.5, 0), (0.4, 0), (0.3, 1)])
def test_a_chance_limit_finds_its_unit(limit, chance):
    problem = rc.chance_limit(repeated([0.1], f"load<={limit}", horizon=4)[0], "load", 1)
    assert_allclose(rc.solve(problem).constraint_values, [chance])
