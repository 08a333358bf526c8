"""Reproduces the papers' tables, and writes the results page from the recorded runs."""
