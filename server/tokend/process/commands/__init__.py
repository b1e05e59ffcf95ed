"""One module for each subcommand of `tokend`, imported only when it runs."""
