"""Suites: grids of scenarios, defences and seeds."""
