"""The audit: the worst case per image, from whichever tactics pay on the model at hand."""
