"""PyTorch's private API, and helpers that need nothing but torch."""
