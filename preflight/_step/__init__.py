"""The dry step, and the explanation of its failures."""
