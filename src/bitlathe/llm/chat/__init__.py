"""Chats: from messages and tools to a prompt, and from a reply to its reasoning, its answer and its tool calls."""
