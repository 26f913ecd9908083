"""`%load_ext oomwise` and `%oomwise`."""

import importlib
import sys
from typing import Any

from oomwise._base.errors import OomwiseError
from oomwise._base.sizes import MIB, format_size
from oomwise.api.watching import Watch


class _Extension(Watch):
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        super().__init__(None, program="The notebook")
        self.__enter__()
        self._note(getattr(sys, "last_value", None))  # users arrive after the crash
        shell.events.register("post_run_cell", self._cell_ended)
        shell.register_magic_function(self.oomwise, magic_name="oomwise")

    def close(self) -> None:
        self._shell.events.unregister("post_run_cell", self._cell_ended)
        self._shell.magics_manager.magics["line"].pop("oomwise", None)
        self.__exit__(None, None, None)

    @staticmethod
    def _kernel() -> Any:
        """It needs torch, which the notebook must be the first to import."""
        return importlib.import_module("oomwise.frameworks.ipython")

    def _note(self, error: BaseException | None) -> None:
        if error is not None and self._probe is not None:
            self._kernel().note_failed_cell(self._probe, error)

    def _cell_ended(self, result: object = None) -> None:
        self._note(getattr(result, "error_in_exec", None))

    def oomwise(self, line: str) -> None:
        """%oomwise        shows the verdict so far, and what holds memory now.
        %oomwise clear  forgets the last traceback and every Out[n].
        """
        from IPython.core.error import UsageError

        if line.strip() not in ("", "clear"):
            raise UsageError(f"%oomwise does not know {line.strip()!r}: write `%oomwise` or `%oomwise clear`")
        if self._probe is None:
            print("oomwise: this notebook has not imported torch yet, so there is nothing to tell.")
        elif line.strip():
            self._clear()
        else:
            try:
                self._show()
            except OomwiseError as error:
                raise UsageError(str(error)) from None

    def _clear(self) -> None:
        freed = self._kernel().clear_leftovers(self._shell)
        sizes = ", ".join(f"{format_size(size)} ({device})" for device, size in freed.items() if size >= MIB)
        print(f"oomwise: forgot the last traceback and every Out[n], which freed {sizes or 'under 1 MiB'}.")

    def _show(self) -> None:
        from IPython.display import publish_display_data

        from oomwise.api.diagnosis import diagnose_recording
        from oomwise.report.html.page import render_inline
        from oomwise.report.terminal import as_text

        self._kernel().take_inventory(self._probe)
        case = diagnose_recording(self._recording())
        text = as_text(case.report)
        publish_display_data({"text/plain": text, "text/html": render_inline(case.report, case.draw(), text)})  # type: ignore[no-untyped-call]


_loaded: dict[int, _Extension] = {}


def load(shell: Any) -> None:
    unload(shell)
    _loaded[id(shell)] = _Extension(shell)


def unload(shell: Any) -> None:
    if extension := _loaded.pop(id(shell), None):
        extension.close()
