"""Granite, with and without Mamba layers."""
