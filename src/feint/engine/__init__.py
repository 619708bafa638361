"""Passes through a model: quick, counted, and without changing it."""
