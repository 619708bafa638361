"""What every attack runs on: the run, the tracker of best examples, and the final refinement."""
