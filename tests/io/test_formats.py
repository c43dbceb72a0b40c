"""Files of format version 1, which every release must open whole. Never write them again."""

import json
import shutil

import jax
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import rescrl_jax as rc
from manual import ROOT, natural_gradient
from oracles import clarabel, quadratic
from rescrl_jax.configs.config import load_config

FOLDER = ROOT / "tests/data/format1"


def with_totals(results, steps=2):
    """As format 3 and earlier have them, where a rate's total has so many steps."""
    factors = results.per_step.reset_coords(drop=True) * (steps - 1) + 1
    totals = results.relaxed_thresholds * factors
    return results.assign(relaxed_thresholds=totals).drop_vars(["hard", "per_step"])


def test_the_problem():
    problem = rc.load_problem(FOLDER / "problem.npz")
    assert (problem.state_names, problem.action_names) == (("NA", "007"), ("wait", "go"))
    assert_allclose(problem.transition_matrix().toarray(), [[0.75, 0.25], [0, 1], [0, 0], [1, 0]])
    assert_array_equal(problem.reward, [[1, 3], [0, 2]])
    assert_array_equal(problem.utilities, [[[0, 4], [0, 1]], [[1, 0], [0, 1]]])
    assert_array_equal(problem.action_mask, [[True, True], [False, True]])
    assert (problem.discount, list(problem.initial)) == (0.5, [0.25, 0.75])
    assert (problem.constraint_names, list(problem.thresholds)) == (("harm", "calm"), [1, 0.5])
    limits = problem.constraints
    assert [(r.sign, r.hard, r.per_step) for r in limits.rules] == [(-1, 0, 1), (1, 1, 0)]
    assert list(limits.units) == [2, 3]


def test_the_results():
    results = rc.load_results(FOLDER / "results.nc")
    assert results.gap.dims == ("algorithm", "alpha", "threshold.harm", "seed")
    assert (list(results.state), list(results.step)) == (["NA", "007"], [10, 20])
    assert json.loads(results.attrs["config"])["plot"] == {"title": "Format 1"}
    problem = rc.load_problem(FOLDER / "problem.npz").replace(thresholds={"harm": 0.5})
    exact = results.sel(algorithm="Exact", alpha=1).squeeze()
    assert exact.status == "CONVERGED"
    told = rc.report(problem, exact)
    assert_allclose(told.limits["achieved"], exact.constraint_values / [2, 1])
    assert "not solved" not in str(told)
    assert_allclose(exact.objective, clarabel(problem, quadratic(1.0)), rtol=1e-8)


def test_the_config_resumes_from_the_checkpoint_to_the_results(tmp_path):
    shutil.copytree(FOLDER / "checkpoint", tmp_path, dirs_exist_ok=True)
    seen, arguments = [], load_config(FOLDER / "config.toml").arguments
    resumed = rc.sweep(**arguments, checkpoint=tmp_path, progress=lambda *at: seen.append(at))
    assert seen[0] == (4, 4)
    xarray.testing.assert_equal(with_totals(resumed), rc.load_results(FOLDER / "results.nc"))


def test_results_save_and_load_whole_and_other_files_are_refused(tmp_path):
    results = rc.load_results(FOLDER / "results.nc").rename({"threshold.harm": "threshold.$/5%"})
    rc.save_results(results, tmp_path / "again.nc")
    xarray.testing.assert_identical(
        rc.load_results(tmp_path / "again.nc"), results.assign_attrs(format_version=5)
    )
    xarray.Dataset(attrs={"format_version": 6}).to_netcdf(tmp_path / "later.nc", engine="h5netcdf")
    with pytest.raises(ValueError, match="format version 6: upgrade"):
        rc.load_results(tmp_path / "later.nc")
    with pytest.raises(ValueError, match="not a valid netCDF"):
        rc.load_results(FOLDER / "config.toml")


@pytest.mark.parametrize(
    "stored",
    [
        np.float64(17965).tobytes(),
        np.float64(0.123).tobytes(),
        np.float64(4.56).tobytes(),
        b"NOT_CONVERGED",
        b"downtime",
        b"ResOPG-PD",
        b"1 x cpu",
        b"reward_value",
    ],
    ids=["value", "axis", "scalar", "status", "label", "scalar text", "attribute", "name"],
)
def test_one_flipped_bit_in_results_is_refused(tmp_path, stored):
    results = xarray.Dataset(
        {
            "reward_value": ("alpha", [1.0, 17965]),
            "status": ("alpha", ["CONVERGED", "NOT_CONVERGED"]),
            "is_optimal": ("alpha", [True, False]),
            "gap": 4.56,
        },
        {"alpha": [0.123, 1], "constraint": ["downtime", "ü"], "method": "ResOPG-PD"},
        {"device": "1 x cpu", "format_version": 5, "short": "x", "empty": ""},
    )
    path = tmp_path / "results.nc"
    rc.save_results(results, path)
    xarray.testing.assert_identical(rc.load_results(path), results)
    # HDF5 may keep an unused copy of an attribute, so the bit is flipped in every copy.
    path.write_bytes(path.read_bytes().replace(stored, bytes([stored[0] ^ 1]) + stored[1:]))
    with pytest.raises(ValueError, match="results.nc: it is not a valid netCDF"):
        rc.load_results(path)


def test_plain_xarray_reads_new_results_as_earlier_releases_do(tmp_path):
    results = rc.load_results(FOLDER / "results.nc")
    rc.save_results(results, tmp_path / "again.nc")
    plain = xarray.load_dataset(tmp_path / "again.nc", engine="h5netcdf")
    xarray.testing.assert_equal(plain, results)
    assert plain.attrs == results.attrs | {"format_version": 5}


def test_a_users_algorithm_resumes(tmp_path):
    """Its digest is of the kernels of its day, so a stored run is made again to recognise it."""
    shutil.copytree(FOLDER / "own_algorithm", tmp_path, dirs_exist_ok=True)
    seen, method = [], natural_gradient()(0.1, 4)
    options = {"checkpoint": tmp_path, "progress": lambda *at: seen.append(at)}
    rc.sweep(rc.problems.three_locations(), rc.QuadraticCost(1.0), method, **options)
    assert seen[0] == (1, 1)


NETWORK = FOLDER.parent / "format4"


def test_a_stored_network_acts_as_it_did():
    act = rc.actor(rc.load_results(NETWORK / "network.nc"))
    action = act(jax.random.PRNGKey(0), np.array([0.5, -1.0, 0.25, 0.0]), 2)
    assert_allclose(action, [-0.0205557517923788, -0.5803809365537684], rtol=1e-12)


def test_an_environments_checkpoint_resumes_without_its_unproved_status(tmp_path):
    shutil.copytree(NETWORK / "checkpoint", tmp_path, dirs_exist_ok=True)
    task = rc.problems.tracking(horizon=4, limits=(50.0, 50.0))
    method, seen = rc.ResPPO(64, environments=4, rollout=4, minibatches=1, width=4), []
    with pytest.raises(ValueError, match="another sweep"):
        rc.sweep(
            rc.problems.tracking(horizon=4, limits=(50.0, 50.0), target=(9.0, 9.0)),
            None,
            method,
            checkpoint=tmp_path,
        )
    with pytest.warns(UserWarning, match="earlier release's ResPPO"):
        resumed = rc.sweep(
            task, None, method, checkpoint=tmp_path, progress=lambda *at: seen.append(at)
        )
    stored = rc.load_results(NETWORK / "network.nc")
    assert seen[0] == (1, 1)
    assert (stored.status, resumed.status) == ("FEASIBLE", "INCONCLUSIVE")
    for name in ("parameters", "reward_value", "constraint_values"):
        assert_array_equal(resumed[name], stored[name])
    assert "meets every threshold as asked" in str(rc.report(task, stored))


def test_a_stored_shared_network_acts_as_it_did():
    results = rc.load_results(FOLDER.parent / "format5/shared.nc")
    actors = (rc.actor(results.sel(alpha=alpha), deterministic=True) for alpha in (0.1, 10))
    actions = [act(None, np.array([0.5, -1.0, 0.25, 0.0]), 2) for act in actors]
    assert_allclose(
        actions,
        [[-0.06788967282048915, 0.5204377894023775], [-0.1386882216713788, 0.46996256095031286]],
        rtol=1e-12,
    )
