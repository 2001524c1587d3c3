"""Overlap, surface distances, Jacobians and quality control."""
