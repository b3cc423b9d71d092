"""`shardsage init`: from a look at the tables to a first job file."""
