"""Tools that explain a problem, its equilibrium or a run."""
