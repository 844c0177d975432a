"""The shapes of requests, streams, errors and admin replies. No I/O."""
