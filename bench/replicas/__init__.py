"""Real gateway replicas in front of emulated workers, on loopback."""
