"""The one model of a provider's cache: layouts, the prefix tree, conversations and `bill`."""
