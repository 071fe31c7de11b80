"""Simulated data with a known answer, as arrays."""
