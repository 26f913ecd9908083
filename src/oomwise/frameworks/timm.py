"""timm under `fit`: pretrained weights have the shapes of the random ones, so they are not downloaded."""

from types import ModuleType

from oomwise.simulate.fit.session import RehearsalSession


def skip_pretrained_weights(builder: ModuleType, session: RehearsalSession) -> None:
    session.patches.wrap(builder, "load_pretrained", lambda *_, **__: None)
