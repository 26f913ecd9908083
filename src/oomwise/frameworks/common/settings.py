"""Records a framework's settings, and the line of the user's that made them."""

import sys
from collections.abc import Iterable

from oomwise._base.code_origin import CodeOrigin, origin_of
from oomwise.evidence.records import FrameworkSettings
from oomwise.probe.attributes import attributes, type_name
from oomwise.probe.events import notify
from oomwise.probe.tracker import Tracker
from oomwise.probe.user_frames import frames_outward, user_location


def note_settings(framework: str, owner: object, names: Iterable[str]) -> None:
    members = attributes(owner)
    values = {name: int(members[name]) for name in names if type(members.get(name)) in (int, bool)}
    # A dataclass's `__init__` is generated, and has no file.
    frames = frames_outward(sys._getframe(1))
    location = user_location(one for one in frames if origin_of(one.f_code.co_filename, True) is CodeOrigin.USER)
    notify(Tracker.settings_seen, FrameworkSettings(framework, type_name(type(owner)), location, values))
