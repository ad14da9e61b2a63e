"""The job of comparing two trees, or checking one for damage."""
