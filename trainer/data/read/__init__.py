"""Sources -> files -> rows -> chats."""
