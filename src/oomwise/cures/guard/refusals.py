from oomwise.cures.guard.distributed import sharding_of

name_sharding = sharding_of  # MOVED
