"""Packs records into one buffer, which DataLoader workers read without copying it."""
