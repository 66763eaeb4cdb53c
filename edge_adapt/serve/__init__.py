"""The HTTP server: predictions, metrics, controls and the live page."""
