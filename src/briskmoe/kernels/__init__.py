"""Device code and the weight layouts that it reads."""
