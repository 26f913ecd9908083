from oomwise.evidence.writer import encode as encode  # MOVED
