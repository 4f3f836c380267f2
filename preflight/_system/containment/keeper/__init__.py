"""The one process of a check that stays outside the containment, and decides what may leave it."""
