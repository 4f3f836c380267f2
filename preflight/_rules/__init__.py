"""Evidence in, findings out: one file for each family of rules."""
