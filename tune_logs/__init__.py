"""Measured best configs, shipped as JSON Lines files in this folder."""
