"""Defines the `llamasup batch` command and its subcommands."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llamasup.cli.client import Client
from llamasup.cli.hangup import surviving_hangup
from llamasup.cli.options import AsJson, ConfigFile, Url
from llamasup.cli.output import console, print_json, report, say
from llamasup.config.units import show_count, show_number
from llamasup.errors import ConfigError, LlamasupError, Problem

if TYPE_CHECKING:
    from llamasup.cli.batch_object import BatchObject

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Run files of requests in the background.")

BatchId = Annotated[str, typer.Argument(metavar="BATCH", help="Its id, as `submit` and `list` show it.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress until the batch ends. Ctrl-C leaves it running.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT", help="Write the results to this file.")]
AsText = Annotated[bool, typer.Option("--text", help="Give each result as its custom_id, a tab, and the answer.")]


@app.command()
def submit(
    file: Annotated[Path, typer.Argument(help="OpenAI's batch JSONL, or plain text with one prompt a line.")],
    model: Annotated[str | None, typer.Option(metavar="M", help="The model or pool for every line.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message for plain prompts.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="For plain prompts.")] = None,
    prompts: Annotated[bool, typer.Option("--prompts", help="The lines are prompts, even if they are JSON.")] = False,
    wait: Wait = False,
    output: Output = None,
    as_text: AsText = False,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Check a file, and run it as a batch. -o implies --wait."""
    from llamasup.cli.batch_input import Converter
    from llamasup.cli.batch_output import is_stdout, open_output
    from llamasup.cli.batch_transfer import copy_results, send, wait_for_validation
    from llamasup.cli.batch_view import counts

    if as_text and not output:
        raise typer.BadParameter("--text is the form of the file that -o names")
    if output and os.path.realpath(output) == os.path.realpath(file):
        raise typer.BadParameter("-o would overwrite the input")
    connect = partial(Client, url, config)
    if output and is_stdout(output):
        # Messages go to stderr. This is never undone, so that even a final error stays out of the results.
        sys.stdout = sys.stderr
    with surviving_hangup(), ExitStack() as open_files:
        # The output is opened first, so that a wrong path fails at once and not after hours of work.
        out = open_files.enter_context(open_output(output)) if output else None
        batch = send(connect(), Converter(file, model, system, max_tokens, prompts or None))
        hint = _how_to_go_on(batch.id, url, config, output, as_text=as_text)
        with _naming_the_batch(batch.id, hint):
            batch = wait_for_validation(connect, batch)
        if batch.errors:
            raise ConfigError(Problem(file, error.line, error.message) for error in batch.errors.data)
        if not as_json:
            say(f"{batch.id}: {show_count(batch.summary.total, 'line')} for {batch.summary.model}")
        if not (wait or out):
            if as_json:
                print_json(batch.raw)
            return
        # The output is closed in this block, so that a failure to write it names the batch too.
        with _naming_the_batch(batch.id, hint), open_files.pop_all():
            batch = _wait_for(batch, url, config)
            if out:
                copy_results(connect(), batch.id, out, as_text=as_text, as_array=False)
        fetch = _command(["results", batch.id], url, config)
        where = f"The results are in {output}." if output else f"`{fetch}` prints the results."
        report(batch.raw, f"{batch.summary.status}: {counts(batch.summary)}. {where}", as_json=as_json)
    raise typer.Exit(_exit_status(batch))


@app.command("list")
def list_batches(
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many, from the newest.")] = 20,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """List the batches, newest first."""
    from llamasup.cli.batch_transfer import newest_batches
    from llamasup.cli.batch_view import batch_table

    batches = newest_batches(Client(url, config), limit)
    if as_json:
        print_json([batch.raw for batch in batches])
    elif batches:
        console().print(batch_table(batch.summary for batch in batches))
    else:
        say("There are no batches. `llamasup batch submit FILE` starts one.")


@app.command()
def show(
    batch_id: BatchId, wait: Wait = False, url: Url = None, config: ConfigFile = None, as_json: AsJson = False
) -> None:
    """Show a batch's progress, usage and errors."""
    from llamasup.cli.batch_transfer import fetch_batch
    from llamasup.cli.batch_view import details

    batch = fetch_batch(Client(url, config), batch_id)
    if wait:
        with surviving_hangup(), _naming_the_batch(batch.id, _how_to_go_on(batch.id, url, config)):
            batch = _wait_for(batch, url, config)
    if as_json:
        print_json(batch.raw)
    else:
        for name, value in details(batch):
            if value:
                say(f"{name:9} {value}")
    raise typer.Exit(_exit_status(batch) if wait else 0)


@app.command()
def results(
    batch_id: BatchId,
    output: Output = None,
    as_text: AsText = False,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Print the answers and errors so far, as JSONL in input order. --json makes them one array."""
    from llamasup.batch.objects import Status
    from llamasup.cli.batch_output import open_output
    from llamasup.cli.batch_transfer import copy_results, fetch_batch

    if as_text and as_json:
        raise typer.BadParameter("--text does not go with --json")
    client = Client(url, config)
    summary = fetch_batch(client, batch_id).summary
    with open_output(output) if output else nullcontext(sys.stdout.buffer) as out:
        count = copy_results(client, batch_id, out, as_text=as_text, as_array=as_json)
    if summary.status != Status.COMPLETED:
        lines = f"{show_number(count)} of {show_count(summary.total, 'line')}"
        print(f"{lines}; the batch is {summary.status}.", file=sys.stderr)


@app.command()
def cancel(batch_id: BatchId, url: Url = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Stop a batch. The results so far are kept."""
    from llamasup.cli.batch_transfer import cancel_batch
    from llamasup.cli.batch_view import counts

    batch = cancel_batch(partial(Client, url, config), batch_id)
    report(batch.raw, f"{batch.id} is cancelled, at {counts(batch.summary)}.", as_json=as_json)


@app.command()
def delete(batch_id: BatchId, url: Url = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Delete the input and the results of a batch that has ended, to make room in the store."""
    from llamasup.cli.batch_transfer import delete_file, fetch_batch

    client = Client(url, config)
    batch = fetch_batch(client, batch_id)
    if not batch.has_ended:
        raise LlamasupError(f"{batch.id} has not ended. `llamasup batch cancel` stops it.")
    file_ids = filter(None, (batch.input_file_id, batch.output_file_id, batch.error_file_id))
    deleted = [file_id for file_id in file_ids if delete_file(client, file_id)]
    report({"deleted": deleted}, f"Deleted {show_count(len(deleted), 'file')} of {batch.id}.", as_json=as_json)


def _wait_for(batch: "BatchObject", url: str | None, config: Path | None) -> "BatchObject":
    from llamasup.cli.batch_transfer import follow
    from llamasup.cli.batch_view import progress_display

    with progress_display() as display:

        def show_and_check(latest: "BatchObject") -> bool:
            display(latest.summary)
            return latest.has_ended

        return follow(partial(Client, url, config), batch, show_and_check)


@contextmanager
def _naming_the_batch(batch_id: str, hint: str) -> Iterator[None]:
    """Turns Ctrl-C, or an expected failure, into an error that names the batch and ends with `hint`."""
    try:
        yield
    except KeyboardInterrupt:
        raise LlamasupError(f"{batch_id} goes on. {hint}") from None
    except LlamasupError as error:
        raise LlamasupError(f"{str(error).removesuffix('.')}. The batch is {batch_id}. {hint}") from None


def _how_to_go_on(
    batch_id: str, url: str | None, config: Path | None, output: Path | None = None, *, as_text: bool = False
) -> str:
    """Returns a sentence that tells the user how to go on waiting for a batch after an interruption.

    If `output` is given, the sentence also has the command that writes the results there.
    """
    follow = _command(["show", batch_id, "--wait"], url, config)
    if not output:
        return f"`{follow}` follows it again."
    form = ["--text"] if as_text else []
    fetch = _command(["results", batch_id, "-o", str(output), *form], url, config)
    return f"`{follow}` follows it again, and `{fetch}` then writes the results."


def _command(words: list[str], url: str | None, config: Path | None) -> str:
    """Returns the shell command `llamasup batch WORDS`, with `url` and `config` so that it reaches the same daemon."""
    line = ["llamasup", "batch", *words]
    if url:
        line += ["--url", url]
    if config:
        line += ["--config", str(config)]
    return shlex.join(line)


def _exit_status(batch: "BatchObject") -> int:
    from llamasup.batch.objects import Status

    return 0 if batch.summary.status == Status.COMPLETED and not batch.summary.failed else 1
