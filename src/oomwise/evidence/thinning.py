import sys

from oomwise.evidence import reader

sys.modules[__name__] = reader  # MOVED
