from oomwise.probe.holders.nodes import Node as Node  # MOVED
