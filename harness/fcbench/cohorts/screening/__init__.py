"""Checks on the values that were read, whatever their format. docs/checks.md describes them."""
