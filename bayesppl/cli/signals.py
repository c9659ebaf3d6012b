"""Converts SIGINT and SIGTERM to exceptions, so that the stack unwinds and temporary files are removed."""

import signal
import sys
import threading
from typing import NoReturn

_RETRY_SECONDS = 0.05


class SignalHandler:
    """Raises an exception for each signal, and resends a signal whose exception Python discards.

    Numba's compiler spends much of its time in destructors and C callbacks, where Python passes an exception to
    `sys.unraisablehook` and continues. Partially constructed objects also raise there after an interrupt.

    Attributes:
        last_signal: Number of the last signal, or 0.
    """

    def __init__(self) -> None:
        self.last_signal = 0

    def install_hooks(self) -> None:
        signal.signal(signal.SIGTERM, self._raise_exit)
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # Background jobs ignore SIGINT.
            signal.signal(signal.SIGINT, self._raise_exit)
        sys.unraisablehook = self._handle_unraisable

    def _raise_exit(self, signal_number: int, frame: object) -> NoReturn:
        self.last_signal = signal_number
        raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)

    def _handle_unraisable(self, unraisable: sys.UnraisableHookArgs) -> None:
        if not self.last_signal:
            sys.__unraisablehook__(unraisable)
        elif issubclass(unraisable.exc_type, KeyboardInterrupt | SystemExit):
            # An immediate signal would raise inside this hook and be discarded again.
            retry_timer = threading.Timer(_RETRY_SECONDS, signal.raise_signal, [self.last_signal])
            retry_timer.daemon = True
            retry_timer.start()
