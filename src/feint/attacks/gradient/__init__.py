"""Attacks that follow the gradient inside a given bound."""
