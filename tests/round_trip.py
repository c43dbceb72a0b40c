"""The main job and each stored format, with only the package's own dependencies.

`.ci/run` runs it on their lowest versions, in a folder with `data/` and `crossing.csv`.
"""

import numpy as np
import xarray

import rescrl_jax as rc

if __name__ == "__main__":
    words = {"discount": 0.9, "start": "shore", "terminal": ["home", "lake"]}
    rc.save_problem(rc.load_problem("crossing.csv", constraints=["fall<=0.05"], **words), "p.npz")
    methods = [rc.Exact(), rc.ResOPGPD(0.005, 2000), rc.ParametricPD(0.1, 5)]
    arguments = rc.load_problem("p.npz"), rc.QuadraticCost(1.0), methods
    options = {"over": {"alpha": [20, 40]}, "record_every": 5, "checkpoint": "checkpoint"}
    results = rc.sweep(*arguments, **options)
    # A unit of falls buys 4 of reward, so 2αξ = −4.
    np.testing.assert_allclose(results.relaxation[0, :, 0], [-0.1, -0.05])
    xarray.testing.assert_identical(rc.sweep(*arguments, **options), results)
    rc.save_results(results, "results.nc")
    xarray.testing.assert_equal(rc.load_results("results.nc"), results)
    for version in ("format1", "format2"):
        assert "CONVERGED" in rc.load_results(f"data/{version}/results.nc").status
