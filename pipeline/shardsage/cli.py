"""The command line: parse, call a verb, print."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Annotated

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
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def _show(verb: Callable[[], api.Result], as_json: bool) -> None:
    try:
        with redirect_stdout(sys.stderr):  # whatever a library prints, standard output is the result alone
            result = verb()
    except (JobError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, JobError) else 1) from None
    print(json.dumps(result, default=bytes.hex) if as_json else "\n".join(summary.lines(result)))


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


def _add_plain_command(verb: Callable[..., api.Result]) -> None:
    @app.command(verb.__name__, help=verb.__doc__)
    def command(job: JobFile, overrides: Set = None, as_json: Json = False) -> None:
        _show(lambda: verb(job, overrides or ()), as_json)


for _verb in (api.run, api.ingest, api.train):
    _add_plain_command(_verb)


@app.command()
def embed(
    job: JobFile,
    run_id: Annotated[str | None, typer.Option(metavar="ID", help="The run's folder, such as a date.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="URL", help="A model's folder, or a workdir for its current model.")
    ] = None,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Publish every node's embedding, after ingesting if the tables changed. Never trains."""
    _show(lambda: api.embed(job, overrides or (), run_id=run_id, model=model), as_json)


_add_plain_command(api.evaluate)


@app.command()
def similar(
    job: JobFile,
    node: Annotated[str, typer.Argument(metavar="ID", help="The node's id.")],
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
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Write every user's top k unseen items as Parquet."""
    _show(lambda: api.recommend(job, overrides or (), k=k, query_type=query_type, exact=exact), as_json)


_add_plain_command(api.status)


def main() -> None:
    app(prog_name="shardsage")
