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
        super().__init__(None, program="The notebook", out_option=None)
        self.__enter__()
        self._record_error(getattr(sys, "last_value", None))  # the extension is often loaded after the OOM
        shell.events.register("post_run_cell", self._cell_ended)
        shell.register_magic_function(self.oomwise, magic_name="oomwise")

    def close(self) -> None:
        self._shell.events.unregister("post_run_cell", self._cell_ended)
        self._shell.magics_manager.magics["line"].pop("oomwise", None)
        self.__exit__(None, None, None)

    @staticmethod
    def _ipython_support() -> Any:
        """Returns the module that reads the kernel. It imports torch, which the notebook must be the first to do."""
        return importlib.import_module("oomwise.frameworks.ipython")

    def _record_error(self, error: BaseException | None) -> None:
        if error is not None and self._probe is not None:
            self._ipython_support().note_failed_cell(self._probe, error)

    def _cell_ended(self, result: object = None) -> None:
        self._record_error(getattr(result, "error_in_exec", None))

    def oomwise(self, line: str) -> None:
        """%oomwise        shows the diagnosis so far, and what holds memory now.
        %oomwise clear  frees the memory held by the last traceback and every Out[n].
        """
        from IPython.core.error import UsageError

        if line.strip() not in ("", "clear"):
            raise UsageError(f"unknown argument {line.strip()!r}: write `%oomwise` or `%oomwise clear`")
        if self._probe is None:
            print("oomwise: this notebook has not imported torch yet, so there is nothing to report.")
        elif line.strip():
            self._clear()
        else:
            try:
                self._show()
            except OomwiseError as error:
                raise UsageError(str(error)) from None

    def _clear(self) -> None:
        freed = self._ipython_support().clear_leftovers(self._shell)
        sizes = ", ".join(f"{format_size(size)} ({device})" for device, size in freed.items() if size >= MIB)
        print(f"oomwise: cleared the last traceback and every Out[n], which freed {sizes or 'under 1 MiB'}.")

    def _show(self) -> None:
        from IPython.display import publish_display_data

        from oomwise.api.diagnosis import diagnose_recording
        from oomwise.report.html.page import render_inline
        from oomwise.report.terminal import as_text

        self._ipython_support().take_inventory(self._probe)
        diagnosis = diagnose_recording(self._recording())
        text = as_text(diagnosis.report)
        publish_display_data({"text/plain": text, "text/html": render_inline(diagnosis.report, diagnosis.draw(), text)})  # type: ignore[no-untyped-call]


_loaded: dict[int, _Extension] = {}


def load(shell: Any) -> None:
    unload(shell)
    _loaded[id(shell)] = _Extension(shell)


def unload(shell: Any) -> None:
    if extension := _loaded.pop(id(shell), None):
        extension.close()
