"""The workflows. The command line only parses its arguments and calls one of these."""
