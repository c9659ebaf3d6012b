"""Exceptions for invalid input, and formatters for their messages."""

from collections.abc import Iterable

MAX_LISTED_NAMES = 12
MAX_LISTED_CHOICES = 30


class BayespplError(Exception):
    """Invalid input. The message states the location, the problem and the remedy."""


class ImpossibleEvidenceError(BayespplError):
    """The evidence has probability exactly zero.

    Attributes:
        conflict: Variable names of a minimal subset of the evidence that has probability zero.
    """

    def __init__(self, message: str, conflict: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.conflict = conflict


class NoExactAnswerError(BayespplError):
    """No exact answer exists or fits in memory. The message names the cause and points to `sample`."""


def format_name_list(names: Iterable[object], max_count: int = MAX_LISTED_NAMES) -> str:
    """Join `names` with commas; more than `max_count` are abbreviated and followed by their total count."""
    labels = [str(name) for name in names]
    if len(labels) > max_count:
        return f"{', '.join(labels[:MAX_LISTED_NAMES])}, ... ({len(labels):,} in all)"
    return ", ".join(labels)


def format_unknown_name_error(problem: str, name: object, choices: Iterable[str], label: str) -> str:
    """Format an error message that suggests the closest valid name.

    Args:
        problem: Start of the message, such as "sweater has no state".
        name: The name that was not found.
        choices: The valid names.
        label: Introduces the list of `choices`, such as "Its states".

    Returns:
        For example `sweater has no state 'rde'; did you mean 'red'? Its states: red, other`.
    """
    from difflib import get_close_matches

    choices_by_key = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(str(name).casefold()[:200], list(choices_by_key)[:5000], n=1)
    hint = f"; did you mean {choices_by_key[matches[0]]!r}?" if matches else "."
    choice_list = format_name_list(choices_by_key.values(), MAX_LISTED_CHOICES) or "none"
    return f"{problem} {str(name)[:200]!r}{hint} {label}: {choice_list}"


def build_no_exact_answer_error(cause: str) -> NoExactAnswerError:
    """Return the error for a scenario that the exact solver refuses because of `cause`."""
    return NoExactAnswerError(f"no exact answer: {cause}. `sample` draws from the posterior without one")


def build_improper_posterior_error(names: Iterable[str], cause: str) -> BayespplError:
    """Return the error for a posterior with infinite mass, due to the flat priors of `names`."""
    return BayespplError(
        f"the posterior is improper under the flat prior of {format_name_list(names)}: {cause}. "
        "Give it a proper prior, such as a wide Normal, or add observations that determine it"
    )
