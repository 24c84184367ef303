"""Moves the nodes that need only some rows onto packed rows."""
