from oomwise.cures.checkpoints.reader import CheckpointReader

Contents = CheckpointReader  # MOVED
