"""Hollow tensors: large arithmetic is left out, and shapes, types, aliasing and memory stay true."""
