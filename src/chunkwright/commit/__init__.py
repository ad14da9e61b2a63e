"""Changes that appear whole or not at all: three commit protocols, and atomic publishing."""
