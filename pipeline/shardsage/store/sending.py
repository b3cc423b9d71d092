"""The driver's side of an exchange: tasks scatter their rows, and with many parts others relay them."""

from collections.abc import Callable, Sequence
from functools import partial

from shardsage.runtime.executor import Executor
from shardsage.storage.records import FileChecksum, Outcome, Record
from shardsage.storage.workdir import Workdir
from shardsage.store import exchange
from shardsage.store.exchange import Inbox

type Scatter[T] = Callable[[str, T], Outcome | dict[str, FileChecksum]]  # takes the prefix of its files' URLs


class _Relayed(Record):
    rounds: int  # files for each bucket
    tally: Outcome


def send[T](
    executor: Executor,
    workdir: Workdir,
    label: str,
    folder: str,
    groups: int,
    scatter: Scatter[T],
    items: Sequence[T],
    hosts: Sequence[str] = (),
) -> tuple[Inbox, Outcome]:
    """Also returns the tasks' counts and examples together. A rerun keeps what is whole in `folder`."""

    def scattered() -> tuple[list[str], Outcome]:
        work = [(f"{folder}/sent/{i}", item) for i, item in enumerate(items)]
        done = executor.map(label, partial(_scatter_once, folder, scatter), work, hosts)
        examples = list(dict.fromkeys(example for outcome in done for example in outcome.examples))
        tally = Outcome(count=sum(outcome.count for outcome in done), examples=examples)
        return [url for outcome in done for url in outcome.files], tally

    if (span := exchange.span_of(groups)) == 1:
        urls, tally = scattered()
        return Inbox([urls], groups), tally

    buckets = range(-(-groups // span))

    def inbox(rounds: int) -> Inbox:
        return Inbox([[f"{folder}/relayed/{bucket}-{i}" for i in range(rounds)] for bucket in buckets], span)

    if relayed := _Relayed.find(record := f"{folder}/relayed.json"):
        files = [url for urls in inbox(relayed.rounds).urls for url in urls]
        if all(executor.map(label, partial(_is_intact, folder), files)):
            return inbox(relayed.rounds), relayed.tally
    urls, tally = scattered()
    # A relay takes one bucket from as many files as there are buckets, so it holds about one file's rows.
    rounds = [urls[start : start + len(buckets)] for start in range(0, len(urls), len(buckets))]
    targets = inbox(len(rounds))
    work = [(targets.urls[bucket][i], own, bucket) for i, own in enumerate(rounds) for bucket in buckets]
    executor.map(f"{label}, relaying", partial(_relay_once, folder, span), work)
    _Relayed(rounds=len(rounds), tally=tally).write(record)
    workdir.clear(f"{folder}/sent")
    return targets, tally


def _scatter_once[T](root: str, scatter: Scatter[T], work: tuple[str, T]) -> Outcome:
    return Outcome.once(f"{work[0]}.json", root, partial(scatter, *work))


def _relay_once(root: str, span: int, work: tuple[str, list[str], int]) -> None:
    url, sources, bucket = work
    Outcome.once(f"{url}.json", root, lambda: {url: exchange.relay(url, sources, bucket, span)})


def _is_intact(root: str, url: str) -> bool:
    return Outcome.intact(f"{url}.json", root) is not None
