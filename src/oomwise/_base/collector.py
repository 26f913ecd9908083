from oomwise._base.gc_pause import gc_paused

collector_paused = gc_paused  # MOVED
