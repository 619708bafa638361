"""Models, data sets and results, from and to files."""
