"""Suspect cheaply, convict by running: witness batches, bisection and the sweep."""
