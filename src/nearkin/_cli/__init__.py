"""The `nearkin` command. Each subcommand is a module, and defers slow imports to its function for a fast start."""
