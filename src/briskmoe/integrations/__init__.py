"""Adapters for other libraries. Each is imported by name; `import briskmoe` loads none of them."""
