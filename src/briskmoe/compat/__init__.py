"""Other libraries' interfaces, served by briskmoe."""
