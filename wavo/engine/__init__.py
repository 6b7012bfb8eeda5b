"""Runs requests on a device: one scheduler for any model, and a runner for each kind."""
