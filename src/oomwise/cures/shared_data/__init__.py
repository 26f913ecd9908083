"""Records in one buffer, which workers read without copying."""
