from oomwise.cures.checkpoints.optimizer_state import stream_state

place = stream_state  # MOVED
