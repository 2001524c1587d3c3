"""Unbiased template construction."""
