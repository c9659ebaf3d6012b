"""The immutable Scenario, which is validated on construction, with its parser and intermediate representation."""
