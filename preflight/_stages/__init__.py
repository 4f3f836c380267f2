"""The stages of a check. Each gathers evidence and hands it to the rules."""
