"""The command line. Each subcommand is `command` in the module of its name."""
