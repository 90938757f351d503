"""Other processes, here or on a cluster, that each train one seed at a time."""
