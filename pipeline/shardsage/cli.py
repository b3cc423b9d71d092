"""The command line: parse, call a verb, print."""

import io
import json
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Annotated, Any, cast

import typer

from shardsage import api, summary
from shardsage.errors import JobError, RunError

app = typer.Typer(
    help="Node and edge tables in, node embeddings out as Parquet.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

JobFile = Annotated[str, typer.Argument(metavar="JOB", help="The job file: a path or URL.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a dotted key with a YAML value. Repeatable."),
]
Count = Annotated[int, typer.Option("--k", "-k", help="How many.")]
RunId = Annotated[
    str | None, typer.Option(metavar="ID", help="Names the run, and fills {run_id} in table paths.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def _id_as_text(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """SIGTERM, which schedulers and `ray job stop` send, ends a command as Ctrl-C does."""
    received = signal.SIGINT

    def interrupt(*_: object) -> None:
        nonlocal received
        received = signal.SIGTERM
        raise KeyboardInterrupt  # the one exception that Ray's waits let through as it is

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        print(f"Stopped by {received.name}. The same command goes on where this one stopped.", file=sys.stderr)
        raise typer.Exit(128 + received) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _show(verb: Callable[[], api.Result], as_json: bool, job: str = "") -> api.Result:
    try:
        # Whatever a library prints, standard output is the result alone.
        with _stopping_on_signals(), redirect_stdout(sys.stderr):
            result = verb()
    except (JobError, RunError, OSError) as error:
        print(f"error: {summary.printable(str(error))}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, JobError) else 1) from None
    print(json.dumps(result, default=_id_as_text) if as_json else "\n".join(summary.lines(result)))
    if job and not as_json and (command := summary.next_command(result, job)):
        print(f"\nNext: {command}", file=sys.stderr)
    return result


@app.command()
def demo(
    folder: Annotated[str, typer.Argument(help="Where the graph and its results go.")] = "shardsage-demo",
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Generate a small graph, run the whole job on it, and show the result."""
    job = f"{folder}/job.yaml"
    _show(lambda: api.demo(folder, overrides or ()) or api.status(job, overrides or ()), as_json)
    print(f"\nThe job file is {job}. Change it and try: shardsage run {job}", file=sys.stderr)


@app.command()
def init(
    tables: Annotated[list[str], typer.Argument(metavar="TABLE...", help="Tables, or a folder of them.")],
    output: Annotated[str, typer.Option("--output", "-o", help="The job file to write.")] = "job.yaml",
    as_json: Json = False,
) -> None:
    """Look at the tables, and write a commented job file."""
    _show(lambda: api.init(tables, output=output), as_json, output)


def _add_plain_command(verb: Callable[..., api.Result]) -> None:
    @app.command(verb.__name__, help=verb.__doc__)
    def command(job: JobFile, overrides: Set = None, as_json: Json = False) -> None:
        _show(lambda: verb(job, overrides or ()), as_json, job)


def _add_stage_command(verb: Callable[..., api.Result]) -> None:
    @app.command(verb.__name__, help=verb.__doc__)
    def command(job: JobFile, run_id: RunId = None, overrides: Set = None, as_json: Json = False) -> None:
        _show(lambda: verb(job, overrides or (), run_id=run_id), as_json, job)


for _verb in (api.run, api.ingest, api.train):
    _add_stage_command(_verb)


@app.command()
def tune(
    job: JobFile,
    tries: Annotated[
        list[str], typer.Option("--try", metavar="KEY=VALUES", help="A dotted key and a YAML list. Repeatable.")
    ],
    run_id: RunId = None,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Train each combination of settings, and rank them by validation. Publishes nothing."""
    result = _show(lambda: api.tune(job, tries, overrides or (), run_id=run_id), as_json)
    if not as_json:
        settings = [*(overrides or ()), *result["tune"]["candidates"][0]["set"]]
        words = ["shardsage", "run", job, *(word for own in settings for word in ("--set", own))]
        command = shlex.join([*words, *(["--run-id", run_id] if run_id else [])])
        print(
            f"\nPut the first row's settings into the job file, or: {summary.printable(command)}",
            file=sys.stderr,
        )


@app.command()
def embed(
    job: JobFile,
    run_id: RunId = None,
    model: Annotated[
        str | None, typer.Option(metavar="URL", help="A model's folder, or a workdir for its current model.")
    ] = None,
    only: Annotated[
        str | None, typer.Option(metavar="TABLE", help="Just these ids. Never becomes LATEST.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="ID", help="Carry unaffected rows over from this run, or LATEST.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace a run that has this id.")] = False,
    latest: Annotated[bool, typer.Option("--latest", help="Move LATEST even to an earlier date.")] = False,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Publish every node's embedding, after ingesting if the tables changed. Never trains."""
    work = partial(api.embed, job, overrides or (), run_id=run_id, model=model, only=only, since=since)
    _show(partial(work, replace=replace, latest=latest), as_json, job)


_add_plain_command(api.evaluate)


@app.command()
def similar(
    job: JobFile,
    node: Annotated[str, typer.Argument(metavar="ID", help="The node's id, or part of its display name.")],
    k: Count = 10,
    node_type: Annotated[
        str | None, typer.Option("--type", help="The node's type. Default: items first.")
    ] = None,
    among: Annotated[str | None, typer.Option(help="The type of its neighbours. Default: its own.")] = None,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Show the nearest neighbours of one node, with the node table's `display` column."""
    _show(lambda: api.similar(job, node, overrides or (), k=k, node_type=node_type, among=among), as_json)


@app.command()
def recommend(
    job: JobFile,
    k: Count = 20,
    query_type: Annotated[
        str | None, typer.Option("--for", help="The queries' type. Default: the users.")
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Search exactly, however large the catalogue.")
    ] = False,
    among: Annotated[str | None, typer.Option(metavar="TABLE", help="Only these items.")] = None,
    only: Annotated[str | None, typer.Option(metavar="TABLE", help="Only these queries.")] = None,
    include_seen: Annotated[bool, typer.Option("--include-seen", help="Allow repeats.")] = False,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Write every user's top k unseen items as Parquet."""
    options: dict[str, Any] = {"exact": exact, "among": among, "only": only, "include_seen": include_seen}
    _show(lambda: api.recommend(job, overrides or (), k=k, query_type=query_type, **options), as_json)


_add_plain_command(api.status)


@app.command()
def verify(
    job: JobFile,
    run_id: Annotated[str, typer.Argument(metavar="[RUN]")] = "LATEST",
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Check a published run's files against its checksums."""
    _show(lambda: api.verify(job, run_id, overrides or ()), as_json)


@app.command()
def rollback(
    job: JobFile,
    run_id: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="Default: the one before LATEST.")
    ] = None,
    with_model: Annotated[bool, typer.Option("--with-model", help="Make its model CURRENT too.")] = False,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Verify an earlier run, and point LATEST at it."""
    _show(lambda: api.rollback(job, run_id, overrides or (), with_model=with_model), as_json)


@app.command()
def prune(
    job: JobFile,
    keep: Annotated[int | None, typer.Option(help="Also delete all but this many published runs.")] = None,
    models: Annotated[bool, typer.Option("--models", help="Also delete models that nothing uses.")] = False,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Delete what killed jobs left behind."""
    _show(lambda: api.prune(job, overrides or (), keep=keep, models=models), as_json)


def main() -> None:
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="replace")  # a title must not stop an ASCII terminal
    app(prog_name="shardsage")
