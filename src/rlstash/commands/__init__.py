"""What each command does, as functions that return data and print nothing. `cli/` has their arguments and output."""
