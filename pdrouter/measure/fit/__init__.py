"""Fits a profile to a live worker."""
