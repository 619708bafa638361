"""Attacks that need only the scores."""
