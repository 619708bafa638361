"""The HTML report and the terminal summary, from stored results only."""
