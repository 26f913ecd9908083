from oomwise.supervise.kill_reasons import KillDetector

Killers = KillDetector  # MOVED
