"""Enrolled speakers in one SQLite file, and decisions on calls against them."""
