"""Runs plans on a model."""
