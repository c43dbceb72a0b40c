"""Files: models, configs, results and tables."""
