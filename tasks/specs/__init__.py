"""Job files as typed models."""
