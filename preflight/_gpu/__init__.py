"""The real and the simulated device, and their memory."""
