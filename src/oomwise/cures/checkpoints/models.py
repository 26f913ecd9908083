from oomwise.cures.checkpoints.model_state import stream_weights

fill = stream_weights  # MOVED
