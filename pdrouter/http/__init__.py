"""HTTP plumbing on callbacks: the client for workers, and server-sent events."""
