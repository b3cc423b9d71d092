"""The tables in a folder."""

import glob
import re

from shardsage import storage
from shardsage.errors import JobError
from shardsage.job.tables import TableFile
from shardsage.tables.lakehouse import is_lakehouse
from shardsage.tables.reading import column_names, find_files

_PART = r"(?i)(part|chunk|shard|data)?[-_.]?\d.*|[0-9a-f]{8}-.*|.*=.*"  # as writers name a table's pieces
_NO_TABLE = (
    r"(?i)(readme|licen[cs]e|source|notes?|changelog|copying|citation|makefile|dockerfile)(\.(txt|gz))?"
    r"|.*\.(md|rst|ya?ml|toml|ini|cfg|log|lock|html?|pdf|png|jpe?g|svg|py|ipynb|sh|r|sql)"
)


def tables_in(url: str) -> list[str]:
    """The path of each. A file, a glob, and a folder whose files all have the same columns are one table."""
    names = [name for name in storage.children(url) if name[0] not in "._"]
    if all(re.fullmatch(_PART, name) for name in names) or is_lakehouse(url):
        return [url]
    series: dict[str, list[str]] = {}
    for name in names:
        if not (re.fullmatch(_NO_TABLE, name) or "_graph" in storage.children(f"{url}/{name}")):
            series.setdefault(re.sub(r"\d+", "[0-9]*", glob.escape(name)), []).append(f"{url}/{name}")
    found: dict[str, frozenset[str]] = {}
    for pattern, paths in series.items():
        first, last = _columns(paths[0]), _columns(paths[-1])
        if len(paths) > 1 and first == last:  # orders-1.csv, orders-2.csv
            found[f"{glob.escape(url)}/{pattern}"] = first
        else:
            found |= {path: _columns(path) for path in paths}
    is_one = len(set(found.values())) == 1 and sum(map(len, series.values())) == len(names) > 1
    return [url] if is_one or not found else list(found)


def _columns(path: str) -> frozenset[str]:
    """Of a file without a header only the number counts. What is wrong with a file is said later."""
    try:
        names = column_names(TableFile(path=path), find_files("init", path)[0])
    except JobError:
        return frozenset([path])
    return frozenset(name.casefold() for name in names)
