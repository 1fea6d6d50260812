"""One module for each command. Each imports what needs torch only after its arguments have been accepted."""
