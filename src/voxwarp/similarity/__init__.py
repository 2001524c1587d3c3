"""Similarity metrics, the terms of the objective, and statistics of an aligned pair."""
