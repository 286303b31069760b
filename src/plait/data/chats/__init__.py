"""Chats: their messages, their text under a template, and where in it the assistant speaks."""
