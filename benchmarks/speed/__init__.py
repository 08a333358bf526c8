"""Times the library beside its peers, on equal work."""
