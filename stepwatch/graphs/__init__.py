"""Capturing and replaying a step."""
