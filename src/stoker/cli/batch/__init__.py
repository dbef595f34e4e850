"""`stoker run-batch`: the command, and the output file from which it resumes."""
