from oomwise.cures.checkpoints.lazy_tensors import LazyTensors

Store = LazyTensors  # MOVED
