"""Networks that make perturbations, the loop that fits them, and their files."""
