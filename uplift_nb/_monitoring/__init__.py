"""Prometheus, in and out, and Google Cloud Monitoring."""
