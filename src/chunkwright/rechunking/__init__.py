"""The job of copying a file into another layout, and of checking the copy."""
