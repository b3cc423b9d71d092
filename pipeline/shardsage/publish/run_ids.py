"""What a run id may be, and what the date in one means."""

import re

from shardsage.errors import JobError

# No run id has a ~, so these endings make names that no run has.
REPLACEMENT = "~replacement"  # where a run's replacement is built, and LATEST points while the two are swapped
REPLACED = "~replaced"  # in `changes.since`: the id has stood for more than one set of rows

_DATE, _TIME = r"((?:19|20)\d\d)-?([01]\d)-?([0-3]\d)", r"[T_-]?(\d\d)[:-]?(\d\d)?[:-]?(\d\d)?"
_MAX_BYTES = 240  # a file's name has 255, endings included


def check_run_id(run_id: str | None, *, or_latest: bool = False) -> None:
    if run_id is None or (or_latest and run_id == "LATEST"):
        return
    if not re.fullmatch(r"[^\W_][\w.:+=-]{0,127}", run_id) or run_id == "LATEST":
        raise JobError(
            f"'{run_id}' cannot be a run id. Start with a letter or digit, and go on with those and _ . : + = -"
        )
    if len(run_id.encode()) > _MAX_BYTES:
        raise JobError(f"The run id '{run_id}' is too long for a folder's name. Keep to {_MAX_BYTES} bytes.")


def date_in(name: str) -> str:
    """The digits of the date, and perhaps the time, in a run id; empty if it has none."""
    found = re.search(rf"(?<!\d){_DATE}(?:{_TIME})?(?!\d)", name)
    return "".join(found.groups("")) if found and not re.fullmatch("[0-9a-f]{16}", name) else ""  # a digest


def is_backfill(run_id: str | None, latest: str | None) -> bool:
    """Whether both hold a date, and the run's is the earlier."""
    own, other = date_in(run_id or ""), date_in(latest or "")
    return bool(own and other and own < other)
