"""What a run found: the schema, its file and its statistics."""
