"""The worker's HTTP side, in vLLM's shapes."""
