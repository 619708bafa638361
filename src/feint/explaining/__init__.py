"""Maps of what a model's answer rests on, and measures of how good they are."""
