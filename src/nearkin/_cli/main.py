"""The entry point of the `nearkin` command, which registers the subcommands and converts errors to exit statuses."""

import atexit
import gc
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import nearkin
from nearkin._cli import (
    compare,
    compile,
    condense,
    evaluate,
    explain,
    fit,
    forecast,
    impute,
    inspect,
    link,
    outliers,
    predict,
    serve,
    similar,
    update,
)
from nearkin._cli.option_groups import expand_option_groups
from nearkin._cli.streams import flush_or_discard, replace_closed_streams, suppress_broken_pipe
from nearkin._cli.terminal import print_error, show_progress_bars, show_warnings_as_notes
from nearkin._errors import NearkinError, format_for_cli

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Plain help starts faster, and does not interpret users' text as markup.
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("fit")(expand_option_groups(fit.run_fit))
app.command("predict")(expand_option_groups(predict.run_predict))
app.command("explain")(expand_option_groups(explain.run_explain))
app.command("evaluate")(expand_option_groups(evaluate.run_evaluate))
app.command("compare")(expand_option_groups(compare.run_compare))
app.command("forecast")(expand_option_groups(forecast.run_forecast))
app.command("inspect")(expand_option_groups(inspect.run_inspect))
app.command("update")(expand_option_groups(update.run_update))
app.command("condense")(expand_option_groups(condense.run_condense))
app.command("similar")(expand_option_groups(similar.run_similar))
app.command("link")(expand_option_groups(link.run_link))
app.command("outliers")(expand_option_groups(outliers.run_outliers))
app.command("impute")(expand_option_groups(impute.run_impute))
app.command("serve")(serve.run_serve)
app.command("compile")(compile.run_compile)


def _show_version(is_requested: bool) -> None:
    """Print the version and exit if `--version` was given."""
    if is_requested:
        print(f"nearkin {nearkin.__version__}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Nearest-neighbour prediction for real tables.

    \b
    nearkin fit houses.csv --target price -o houses.nearkin
    nearkin predict houses.nearkin new.csv
    """


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments` (by default `sys.argv[1:]`), and return its exit status.

    The status is 0 on success. Invalid input, a lack of memory or an I/O error prints a message and returns 2.
    """
    replace_closed_streams()
    if arguments is None:  # This process is the command. Collecting the imported modules at exit would take 0.3 s.
        atexit.register(gc.freeze)
    status = 0
    try:
        with suppress_broken_pipe(), show_warnings_as_notes(), show_progress_bars():
            status = _run_app(sys.argv[1:] if arguments is None else arguments)
    except NearkinError as error:
        print_error(format_for_cli(error))
    except MemoryError:
        print_error("There is not enough memory for this table. Use fewer rows or columns.")
    except OSError as error:
        print_error(f"{error.filename or 'Cannot write the output'}: {error.strerror or error}.")
    else:
        return status
    finally:
        flush_or_discard(sys.stdout)
        flush_or_discard(sys.stderr)
    return 2


def _run_app(arguments: Sequence[str]) -> int:
    """Run the Typer application and return its exit status.

    `arguments` is passed explicitly: on Windows, Typer expands `*`, `~` and `$` in arguments that it reads itself.
    """
    try:
        app(arguments, prog_name="nearkin")
    except SystemExit as system_exit:
        return int(system_exit.code or 0)
    return 0
