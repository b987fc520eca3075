"""The training loop that all tasks share. Start with `loop.train` and `step.make_step`."""
