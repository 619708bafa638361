"""Every DATA, as a stream of batches."""
