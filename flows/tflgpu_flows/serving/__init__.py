"""Prefect's server, and the deployments that are served on it."""
