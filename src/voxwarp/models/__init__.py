"""Trained networks with their input space, and their serialisation."""
