"""Files: models, results and tables."""
