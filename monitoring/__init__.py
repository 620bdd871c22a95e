"""Prometheus metrics, alert rules, the Grafana dashboard and the live view."""
