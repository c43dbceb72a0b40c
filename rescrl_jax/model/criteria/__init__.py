"""What the "value" of a policy means. Each criterion is one file behind `criterion.Criterion`."""
