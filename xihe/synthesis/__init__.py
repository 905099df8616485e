"""Chats written by another model, through an OpenAI-compatible server."""
