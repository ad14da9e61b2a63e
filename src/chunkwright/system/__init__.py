"""Every call that depends on the operating system, or touches the whole process."""
