"""The commands that findings suggest, ready to paste into a shell."""

import shlex
from collections.abc import Iterator, Sequence

import numpy as np

from refkern.inputs.binding import Feed
from refkern.inputs.options import InputOptions
from refkern.ir.graph import Node
from refkern.model import Model
from refkern.text import escape_line


def format_command(name: str, model: Model, feed: Feed, *options: str) -> str:
    inputs = feed.files or ([] if feed.generated else ["INPUT.npz"])
    if isinstance(feed.sample, int):  # It has no file of its own.
        inputs = [f"SAMPLE_{feed.sample}.npz", *feed.files]
    inputs = [*inputs, *_format_input_options(feed.options)]
    default = next(iter(model.file.signatures.values()))
    signatures = [key for key, graph in model.file.signatures.items() if graph is model.graph and graph is not default]
    arguments = [name, model.label, *inputs, *(f"--signature={key}" for key in signatures), *options]
    return escape_line(shlex.join(["refkern", *arguments]))


def format_explain_command(model: Model, feed: Feed, node: Node, element: Sequence[int]) -> str:
    """How to see where one element of a top-level node's first output comes from."""
    return format_command("explain", model, feed, "--op", str(node.index), "--at", ",".join(map(str, element)) or "0")


def _format_input_options(options: InputOptions) -> Iterator[str]:
    yield from (f"--dim={name}={size}" for name, size in (options.dim or {}).items())
    for flag, values in ("--image-range", options.image_range), ("--mean", options.mean), ("--std", options.std):
        if values is not None:
            yield f"{flag}={','.join(map(str, np.ravel(values)))}"
