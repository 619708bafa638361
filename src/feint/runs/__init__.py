"""What the workflows share: their options, the runner, the worker pool and the output folder."""
