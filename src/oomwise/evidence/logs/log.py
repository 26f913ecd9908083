from oomwise.evidence.logs.parsed_log import *  # MOVED  # noqa: F403
