"""Sends a run to a cluster from elsewhere: through Ray's Jobs API, or as a KubeRay manifest."""
