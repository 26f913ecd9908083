"""Forms batches that each stay under a budget of tokens or bytes."""
