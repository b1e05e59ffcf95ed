"""The command line, the supervisor and its workers."""
