"""Runs a file in OpenAI's batch format through a gateway, as background work."""
