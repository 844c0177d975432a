"""Runs and searches, on an endpoint or on the simulator."""
