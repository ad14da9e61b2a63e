"""New stores in a bucket, which has no rename."""
