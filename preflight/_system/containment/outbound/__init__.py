"""What a contained Python process sends: each call is passed on, or else gets a stand-in."""
