"""Source locations for error messages."""

from typing import Any, NamedTuple

from bayesppl.errors import BayespplError

# An unvalidated mapping from YAML, JSON or the caller.
type RawMapping = dict[Any, Any]


class LocatedDict(dict[Any, Any]):
    """A mapping that records the source line of each key in `lines`."""

    __slots__ = ("lines",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.lines: dict[object, int] = {}


class SourceError(BayespplError):
    """An error whose message already starts with its location."""


class SourceLocation(NamedTuple):
    """A file, a line (0 if unknown) and a context such as a variable name.

    As a context manager, it prefixes itself to any BayespplError that has no location yet.
    """

    origin: str = ""
    line: int = 0
    context: str = ""

    def locate_key(self, container: object, key: object, context: str | None = None) -> SourceLocation:
        """Return the location of `key` in `container`, optionally with a new `context`."""
        line = container.lines.get(key, self.line) if isinstance(container, LocatedDict) else self.line
        return SourceLocation(self.origin, line, self.context if context is None else context)

    def make_error(self, problem: str) -> BayespplError:
        """Return an error with the message `origin:line: context: problem`, omitting the empty parts."""
        prefix = f"{self.origin}:{self.line}" if self.origin and self.line else self.origin
        error_type = SourceError if prefix or self.context else BayespplError
        return error_type(": ".join(part for part in (prefix, self.context, problem) if part))

    def __enter__(self) -> SourceLocation:
        return self

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        if error_type is BayespplError:
            raise self.make_error(str(error)) from None


UNKNOWN_LOCATION = SourceLocation()
