"""Several attacks on several models under one threat."""
