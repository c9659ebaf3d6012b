"""One module for each subcommand, whose `command` is imported on first use."""
