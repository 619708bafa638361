"""Proven robustness: Lipschitz bounds, certificates, and counterfactuals."""
