"""Chooses the edits that make a prompt repeat: sorted tools, moved lines and cut text."""
