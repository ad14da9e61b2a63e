"""Adapters for other libraries. Each imports its third party only when it is used."""
