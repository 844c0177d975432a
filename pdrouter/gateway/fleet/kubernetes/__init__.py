"""Workers that are found as Kubernetes pods."""
