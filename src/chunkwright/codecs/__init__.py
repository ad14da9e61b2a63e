"""Filter pipelines, and the kernel that moves bytes between chunks and arrays."""
