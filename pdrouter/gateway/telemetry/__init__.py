"""Each request's record, the metrics and the access log."""
