"""Files that users write, and files that commands write for them."""
