"""The audit: the worst case per image, from the attacks that work best on the model at hand."""
