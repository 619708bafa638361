"""Proven robustness: bounds on a network's slope, certificates, and counterfactuals."""
