"""What the trial runs of one job may do, and what the last one turned out to need."""

from dataclasses import dataclass, field


@dataclass
class Access:
    """`refused` names the places on the network that the last run was kept from.

    A large file that the job maps for writing is at first only read, since to open it so would copy it. Once a run
    does write to one, `must_run_again` is set, and later runs open such files as the job asks.
    """

    may_use_network: bool = False
    writes_mapped_files: bool = False
    must_run_again: bool = False
    refused: list[str] = field(default_factory=list)
