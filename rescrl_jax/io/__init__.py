"""Reading and writing models, results and CSV files."""
