"""`Prompt` and `Conversation`, which build an agent's requests so that they stay cached."""
