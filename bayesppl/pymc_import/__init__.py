"""Translation of a hand-written `pm.Model` into a Scenario."""
