"""Statistical comparison of posterior draws with the exact posterior. docs/verdict.md describes the method."""
