"""Builds markup as a tree, so that text can only ever be text."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, tostring

from oomwise._base.errors import printable

Child = Element | str | None | Iterable["Child"]


def tag(name: str, *children: Child, **attributes: str) -> Element:
    """`p.muted` is a `p` of that class. `data_x` is the attribute `data-x`."""
    name, *classes = name.split(".")
    element = Element(name, {key.replace("_", "-"): printable(value) for key, value in attributes.items()})
    if classes:
        element.set("class", " ".join(classes))
    _append(element, children)
    return element


def _append(parent: Element, child: Child) -> None:
    if isinstance(child, Element):
        parent.append(child)
    elif isinstance(child, str):
        text = "\n".join(map(printable, child.split("\n")))
        if len(parent):
            parent[-1].tail = (parent[-1].tail or "") + text
        else:
            parent.text = (parent.text or "") + text
    elif child is not None:
        for one in child:
            _append(parent, one)


def prose(text: str) -> list[Child]:
    """What stands between backticks becomes code."""
    pieces = text.split("`")
    if len(pieces) % 2 == 0:
        return [text]
    return [tag("code", piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def markup(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")
