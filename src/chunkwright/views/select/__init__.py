"""Views that take part of a tree: some of its arrays, and some positions of its dimensions."""
