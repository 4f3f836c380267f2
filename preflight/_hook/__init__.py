"""The checks on a script's live objects, in its own process."""
