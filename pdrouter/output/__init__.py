"""Tables and documents, as commands show them."""
