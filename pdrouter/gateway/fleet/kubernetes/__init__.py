"""Workers and replicas that are found as Kubernetes pods."""
