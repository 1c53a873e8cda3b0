"""One module per command. Each has a function of the command's name that returns a `Report`."""
