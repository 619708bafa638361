"""Attacks that need only the label."""
