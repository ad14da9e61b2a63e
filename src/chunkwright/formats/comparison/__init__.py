"""What two trees must share to be equal, and which values are then left to compare."""
