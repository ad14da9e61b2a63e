"""The job of choosing chunks for a real source, and of proving the choice."""
