"""Every MODEL, from a hub or a file."""
