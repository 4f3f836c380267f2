"""What a step teaches: which tokens or classes its loss asks for, and what its outputs can see."""
