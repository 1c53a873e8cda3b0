"""The command line. Each command calls the function of its name and prints the report."""

import atexit
import contextlib
import functools
import gc
import io
import itertools
import json
import os
import runpy
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import argument, option

import refkern
from refkern.errors import RefkernError
from refkern.text import escape_control_characters, indent_continuation_lines

if TYPE_CHECKING:
    from refkern.reporting.report import Report

RUNTIMES = "litert, litert-builtin, litert-ref, tflm, onnxruntime, openvino or tensorflow"
FILES_HELP = """MODEL is a .tflite, .onnx, frozen .pb or .keras file, or a SavedModel directory. INPUT is FILE.npy
in input order, NAME=FILE.npy, an .npz by name, or an ONNX TensorProto; without any, seeded inputs are
generated."""
SPEC_HELP = "An index, a range such as 3..7, a name or an op type."


def _parse_percentage(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (fraction := float(text[:-1]) / 100 if text.endswith("%") else float(text)) <= 1:
            return fraction
    raise click.BadParameter(f"got {text!r}, expected a percentage such as 90%, or a fraction from 0 to 1.")


def _parse_numbers(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.split(",")))


def _parse_dimensions(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> dict[str, int]:
    pairs = [text.rpartition("=") for text in texts]
    if not all(name and size.isdecimal() for name, _, size in pairs):
        raise click.BadParameter(f"got {' '.join(texts)!r}, expected NAME=N, as in batch=4.")
    return {name: int(size) for name, _, size in pairs}


def _combine_options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda command: functools.reduce(lambda decorated, add: add(decorated), reversed(options), command)


input_options = _combine_options(
    option(
        "--dim",
        multiple=True,
        metavar="NAME=N",
        callback=_parse_dimensions,
        help="The size of a dynamic dimension in generated inputs. May be repeated.",
    ),
    option("--image-range", type=_parse_numbers, metavar="LOW,HIGH", help="What pixel values 0 and 255 map to."),
    option("--mean", type=_parse_numbers, metavar="R,G,B", help="Subtracted from an image, after --image-range."),
    option("--std", type=_parse_numbers, metavar="R,G,B", help="Divides an image, after --mean."),
)
samples_option = option(
    "--samples",
    type=Path,
    metavar="PATH",
    help="A directory with one file per sample, or one array file stacked along a new first axis.",
)
steps_option = option(
    "--steps", type=click.IntRange(1), metavar="N", help="Invoke the model N times, keeping its state and its KV cache."
)
model_argument, inputs_argument = argument("model"), argument("inputs", nargs=-1, metavar="[INPUT]...")
json_option = option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
html_option = option("--html", type=Path, metavar="FILE", help="Also write the report as one offline page.")
signature_option = option("--signature", metavar="NAME", help="The signature to use, if the model has several.")
like_option = option("--like", metavar="RUNTIME", help="Whose integer rounding to reproduce.")
python_option = option("--python", metavar="EXE", help="The Python of another environment that has the runtime.")
provider_option = option("--provider", metavar="NAME", help="The execution provider, device or LiteRT accelerator.")
driver_option = option(
    "--driver", type=Path, metavar="FILE.py", help="A runtime of your own, with version() and run()."
)
repro_option = option("--repro", type=Path, metavar="DIR", help="Write a standalone reproducer of each fault here.")
arithmetic_option = option(
    "--arithmetic",
    type=click.Choice(["float32", "tf32", "float16", "bfloat16"]),
    help="The precision in which the runtime computes float32 ops. `check` detects it by default.",
)
fail_on_option = option(
    "--fail-on",
    type=click.Choice(["error", "warning"]),
    default="error",
    show_default=True,
    help="The lowest severity that gives exit code 1.",
)
min_coverage_option = option(
    "--min-coverage",
    type=_parse_percentage,
    metavar="PERCENT",
    help="Verifying less than this, as in 90%, is an error.",
)
plugin_option = option(
    "--plugin",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False),
    expose_value=False,
    callback=lambda context, parameter, files: [runpy.run_path(file) for file in files],
    help="A Python file of yours that registers custom ops.",
)


@click.group(
    epilog="Exit codes: 0 no error found, 1 an error found, 2 refkern could not do the job or verified nothing."
)
@click.version_option(package_name="refkern")
def commands() -> None:
    """Find the op that makes a converted model wrong."""
    from refkern_kernels._backend.jit import set_default_jit_threshold

    set_default_jit_threshold(1.0)  # A command is short-lived, so compiling pays only for long work.


@commands.command(short_help="What should this model output? If NaN, where from?", epilog=FILES_HELP)
@model_argument
@inputs_argument
@samples_option
@steps_option
@input_options
@option("-o", "--output", type=Path, metavar="OUT.npz", help="Write the outputs.")
@option("--all", "keep_all", is_flag=True, help="Write every intermediate tensor too.")
@option(
    "--precision",
    type=click.Choice(["declared", "float64", "float16"]),
    default="declared",
    help="What each op's float64 result is rounded to. By default, its tensor's declared type.",
)
@like_option
@signature_option
@plugin_option
@html_option
@fail_on_option
@json_option
def run(model: str, inputs: Sequence[str], html: Path | None, as_json: bool, **options: Any) -> None:
    """Run a model on the reference kernels, and trace any NaN or overflow to its cause."""
    _validate_outputs(html, output=options["output"])
    _print_report(refkern.run(model, list(inputs), show_progress=True, **options), as_json, html)


@commands.command(short_help="Does this runtime compute each op correctly?", epilog=FILES_HELP)
@model_argument
@inputs_argument
@option("--against", metavar="RUNTIME", help=f"{RUNTIMES}; or captured tensors: an .npz, a directory or one dump.")
@driver_option
@samples_option
@steps_option
@input_options
@option("--op", metavar="SPEC", help=f"Check only these ops. {SPEC_HELP}")
@option("--float16", is_flag=True, help="The runtime computes in float16, as GPUs often do.")
@arithmetic_option
@option("--exact-like", metavar="PROFILE", help="Integer results must equal this profile's bit for bit, as in tflm.")
@option("--timeout", default=120.0, show_default=True, help="Seconds after which the runtime is stopped.")
@python_option
@provider_option
@repro_option
@signature_option
@plugin_option
@html_option
@min_coverage_option
@fail_on_option
@json_option
def check(model: str, inputs: Sequence[str], html: Path | None, as_json: bool, **options: Any) -> None:
    """Verify each op on the runtime's own inputs to it, and then the unmodified model."""
    _validate_outputs(html, repro=options["repro"])
    _print_report(refkern.check(model, list(inputs), show_progress=True, **options), as_json, html)


@commands.command(short_help="Where does a conversion first stop meaning the same?", epilog=FILES_HELP)
@argument("source")
@argument("converted")
@inputs_argument
@samples_option
@steps_option
@input_options
@option(
    "--max-output-error",
    type=_parse_percentage,
    metavar="PERCENT",
    help="The relative RMS error that low precision may cost an output. By default 30%, on given inputs.",
)
@python_option
@plugin_option
@html_option
@min_coverage_option
@fail_on_option
@json_option
def diff(source: str, converted: str, inputs: Sequence[str], html: Path | None, as_json: bool, **options: Any) -> None:
    """Find each op at which CONVERTED differs from SOURCE: a model, a PyTorch .pt2, or an .npz of recorded tensors."""
    _validate_outputs(html)
    _print_report(refkern.diff(source, converted, list(inputs), show_progress=True, **options), as_json, html)


@commands.command(short_help="Which ops must stay in float?", epilog=FILES_HELP)
@argument("source")
@inputs_argument
@option("--quantized", metavar="MODEL", help="The quantized version of SOURCE, in the same format.")
@option("--precision", type=click.Choice(["float16"]), help="Tune for this precision, in place of --quantized.")
@option(
    "--max-output-error",
    required=True,
    type=_parse_percentage,
    metavar="PERCENT",
    help="The relative RMS error that each output may have, as in 5%.",
)
@samples_option
@input_options
@option("-o", "--output", type=Path, metavar="OUT.onnx", help="Write the mixed-precision model.")
@plugin_option
@html_option
@fail_on_option
@json_option
def tune(source: str, inputs: Sequence[str], html: Path | None, as_json: bool, **options: Any) -> None:
    """Find a small set of ops of SOURCE, a float TFLite or ONNX model, to keep in float so that it stays accurate."""
    _validate_outputs(html, output=options["output"])
    _print_report(refkern.tune(source, list(inputs), show_progress=True, **options), as_json, html)


@commands.command(short_help="What is wrong with this file, without running it?")
@model_argument
@signature_option
@plugin_option
@fail_on_option
@json_option
def lint(model: str, as_json: bool, **options: Any) -> None:
    """Find missing tensors, training-mode ops, and invalid weights or scales."""
    _print_report(refkern.lint(model, **options), as_json)


@commands.command()
@model_argument
@option("--nodes", is_flag=True, help="List every node.")
@signature_option
@plugin_option
@fail_on_option
@json_option
def show(model: str, as_json: bool, **options: Any) -> None:
    """What inputs, outputs and ops does it have?"""
    _print_report(refkern.show(model, **options), as_json)


@commands.command(short_help="Extract an op or a range as a model of its own.", epilog=FILES_HELP)
@model_argument
@inputs_argument
@option("--op", required=True, metavar="SPEC", help=SPEC_HELP)
@input_options
@option("-o", "--output", required=True, type=Path, metavar="DIR", help="The directory to write.")
@option(
    "--format",
    type=click.Choice(["model", "c"]),
    default="model",
    help="c writes a C99 header per op instead; -o may then name the .h file.",
)
@like_option
@signature_option
@plugin_option
@fail_on_option
@json_option
def extract(model: str, inputs: Sequence[str], as_json: bool, **options: Any) -> None:
    """Write some ops as a model of their own, with inputs, expected outputs and a script that checks a runtime."""
    _print_report(refkern.extract(model, list(inputs), **options), as_json)


@commands.command(short_help="What does this op mean? How was this element computed?", epilog=FILES_HELP)
@argument("subject", metavar="OP|MODEL")
@inputs_argument
@option("--op", metavar="SPEC", help=SPEC_HELP)
@option("--at", metavar="I,J,...", help="The index of one output element.")
@input_options
@like_option
@signature_option
@plugin_option
@fail_on_option
@json_option
def explain(subject: str, inputs: Sequence[str], as_json: bool, **options: Any) -> None:
    """Explain an op, named as any format spells it; or with a model, derive one element of one op's output."""
    _print_report(refkern.explain(subject, list(inputs) or None, **options), as_json)


@commands.command(short_help="Which ops does this runtime get wrong on edge cases?")
@option("--against", metavar="RUNTIME", help=f"{RUNTIMES}; or an exported directory with a device's outputs.")
@driver_option
@option("--export", type=Path, metavar="DIR", help="Write the cases here, to run them on a device.")
@option("--format", type=click.Choice(["tflite", "onnx", "tensorflow"]), help="Only cases in this model format.")
@option("--op", multiple=True, metavar="TYPE", help="Only this op type, with more cases. May be repeated.")
@option("--seed", default=0, help="Another seed gives other cases.")
@arithmetic_option
@python_option
@provider_option
@repro_option
@fail_on_option
@json_option
def conform(op: Sequence[str], as_json: bool, **options: Any) -> None:
    """Generate one-op models on the edges where kernels break, and verify a runtime on them."""
    _print_report(refkern.conform(op=list(op) or None, show_progress=True, **options), as_json)


@commands.command()
@plugin_option
@json_option
def ops(as_json: bool) -> None:
    """What is supported?"""
    _print_report(refkern.ops(), as_json)


def _validate_outputs(html: Path | None, *, output: Path | None = None, repro: Path | None = None) -> None:
    """Refuse, before any work, a --html path that would lose a file, and one path given for two outputs."""
    from refkern.io.paths import is_same_path, validate_output_file

    destinations = [("--html", html), ("--output", output), ("--repro", repro)]
    if os.path.isfile("/dev/stdout"):
        destinations.append(("standard output", Path("/dev/stdout")))
    if html and repro:
        from refkern.analysis.verification.reproducer_directory import is_reproducer_file_name

        if is_reproducer_file_name(name := html.resolve().name):
            destinations.append(("--repro", repro / name))
    pairs = itertools.combinations([(flag, path) for flag, path in destinations if path], 2)
    for (first_flag, first_path), (second_flag, second_path) in pairs:
        if is_same_path(first_path, second_path):
            raise RefkernError(f"{first_flag} and {second_flag} both write to {first_path}. Give each its own path.")
    if html and repro and is_same_path(html.parent, repro) and not os.path.lexists(repro):
        return  # The command creates that directory.
    if html:
        validate_output_file(html, "HTML")


def _print_report(report: Report, as_json: bool, html: Path | None = None) -> None:
    from refkern.reporting.report import NOTHING_VERIFIED

    if html:
        from refkern.page import write_page

        write_page(report, html)
    _write_stdout(json.dumps(report.to_json(), allow_nan=False) + "\n" if as_json else f"{report}\n")
    if report.is_inconclusive:
        _print_error(NOTHING_VERIFIED)
    sys.exit(report.exit_code)


def _write_stdout(text: str) -> None:
    try:
        click.echo(text, nl=False)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit.
        # A closed pipe, as after `head`, is no failure: the exit code still gives the verdict.
        if not isinstance(error, BrokenPipeError):
            raise RefkernError(f"Cannot write to standard output: {error.strerror}.") from error


def _print_error(message: str) -> None:
    click.echo(f"refkern: {indent_continuation_lines(escape_control_characters(message))}", err=True)


def _format_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "The model needs more memory than there is. Give a smaller input, or use a larger machine."
    if isinstance(error, click.ClickException):
        return error.format_message()
    if isinstance(error, RefkernError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return f"{error!r}. If refkern is at fault, REFKERN_DEBUG=1 shows where."


def main() -> None:
    for name in {"SIGINT", "SIGTERM", "SIGHUP"} & {*dir(signal)}:  # Unwind, so that nothing is left behind.
        if signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may be in a script that the terminal lacks.
    # Read when NumPy is imported. By default each idle BLAS thread spins for 0.1 s, in the worker too.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    atexit.register(gc.freeze)  # The final collection would take a tenth of a short command's time.
    as_json = "--json" in sys.argv
    try:
        # The other commands may start a runtime, which would inherit the limit and whose outputs would count.
        if sys.argv[1:2] in (["run"], ["lint"], ["show"], ["explain"], ["extract"], ["tune"]):
            from refkern.limits import limit_process_memory

            limit_process_memory()
        commands(prog_name="refkern", standalone_mode=not as_json)  # In standalone mode, click exits on bad arguments.
    except Exception as error:
        if not isinstance(error, RefkernError) and os.environ.get("REFKERN_DEBUG"):
            raise
        message = _format_error(error)
        _print_error(message)
        with contextlib.suppress(RefkernError):  # Standard output may be what failed.
            _write_stdout(json.dumps({"findings": [], "error": message}) + "\n" if as_json else "")
        sys.exit(2)
