"""Attacks that evolve a population of sparse changes."""
