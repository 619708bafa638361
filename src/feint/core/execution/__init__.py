"""How a pass through the model is carried out: quickly, counted, and without changing the model."""
