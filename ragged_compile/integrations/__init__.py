"""Private. The little that we know about particular libraries. The passes use none of it."""
