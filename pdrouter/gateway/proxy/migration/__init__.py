"""Request migration: another worker continues a broken stream."""
