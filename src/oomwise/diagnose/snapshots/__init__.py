"""Diagnoses snapshots of the CUDA allocator."""

from oomwise.diagnose.snapshots.explain import explain_snapshot

__all__ = ["explain_snapshot"]
