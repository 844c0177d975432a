"""Processes and replicas that route as one. One leads and decides, and the others follow it."""
