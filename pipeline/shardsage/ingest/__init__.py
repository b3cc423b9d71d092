"""Users' tables to the graph store."""
