"""Which worker holds a prompt's prefix: guessed from traffic, or known from KV events."""
