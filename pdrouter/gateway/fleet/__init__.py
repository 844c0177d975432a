"""The workers: who belongs, who is healthy, and which pairs answer rightly."""
