"""Which workers hold a prompt's KV, by their own account: their KV events."""
