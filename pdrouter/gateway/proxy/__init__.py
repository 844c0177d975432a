"""A request's legs on its workers, and the relay of its answer."""
