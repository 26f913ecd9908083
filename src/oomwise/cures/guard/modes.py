from oomwise.cures.guard.distributed import has_process_group as has_process_group  # MOVED
