"""Decoding and conversation."""
