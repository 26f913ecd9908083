"""What the trial runs of one job may do, and what the last one turned out to need."""

from dataclasses import dataclass, field


@dataclass
class Access:
    """`refused` names the places on the network that the last run was kept from.

    A large file that the job maps for writing is at first spared: it is only read, since to open it so would copy it.
    """

    may_use_network: bool = False
    writes_mapped_files: bool = False
    has_spared: bool = False
    has_written: bool = False
    refused: list[str] = field(default_factory=list)

    def widen(self, has_failed: bool) -> bool:
        """Lets later runs write to mapped files if the last may have needed that. Returns whether to run again."""
        is_needed = self.has_written or (self.has_spared and has_failed)
        self.writes_mapped_files |= is_needed
        return is_needed
