"""The stages of filter pipelines, and the kernel that moves bytes between chunks and arrays."""
