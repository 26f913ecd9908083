"""PyTorch aborts if Python exits before its autograd thread has let go of the last backward pass.

On the null card that pass ends microseconds before the script does, so on a busy machine the thread needs a moment.
"""

import atexit
import sys
import time

atexit.register(lambda: "torch" in sys.modules and time.sleep(0.15))
