"""Clients' connections, and the one handler of their requests."""
