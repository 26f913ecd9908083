from oomwise.allocator.history import BrokenTrace as BrokenTrace  # MOVED
