"""Threads and progress reporting."""
