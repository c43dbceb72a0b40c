"""Answers in the user's own words and units."""
