"""The scheduler, the block allocator and the KV handoff. They know no HTTP."""
