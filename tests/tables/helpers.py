from shardsage.job.tables import TableFile
from shardsage.tables.reading import find_files, survey


def read(path, roles, **keys):
    """The table's columns, as lists."""
    pieces = survey("t", TableFile(path=str(path), **keys), find_files("t", str(path)), roles).pieces
    batches = [batch for piece in pieces for batch in piece.batches()]
    return {name: [value for batch in batches for value in batch[name].to_pylist()] for name in roles}
