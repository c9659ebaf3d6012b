"""Exit statuses of the `bayesppl` command."""

SUCCESS = 0
DISAGREE = 1
BAD_INPUT = 2
INCONCLUSIVE = 3
INTERNAL_ERROR = 70  # Distinct from 1, so that a crash is never read as "disagree".
INTERRUPTED = 130
BROKEN_PIPE = 141

BY_VERDICT = {"agree": SUCCESS, "disagree": DISAGREE, "inconclusive": INCONCLUSIVE}
