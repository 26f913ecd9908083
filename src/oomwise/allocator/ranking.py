from oomwise.allocator.replay import cheapest_fitting as cheapest_fitting  # MOVED
from oomwise.allocator.replay import rank_settings as rank_settings  # MOVED
