"""`stagewise split`: cuts one ONNX model into a pipeline."""

import argparse
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from .options import Subparsers, number

if TYPE_CHECKING:
    from ..split.splitter import Split


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "split",
        help="cut an ONNX model into a pipeline of balanced parts",
        description="Profiles an ONNX model, cuts it so that the slowest part is as fast as it "
        "can be, checks the parts against the whole, and writes them with DIR/pipeline.yaml.",
    )
    parser.add_argument("model", metavar="MODEL.onnx", help="a path, or hf://OWNER/REPO/PATH")
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, required=True)
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--stages", metavar="N", type=number(int, 2), help="the number of parts")
    where.add_argument(
        "--at", metavar="TENSOR,...", action="append", help="cut after each of these tensors"
    )
    parser.add_argument(
        "--shape",
        metavar="NAME=1x3x224x224",
        type=_shape,
        action="append",
        default=[],
        help="the shape of an input to profile with; may be repeated",
    )
    parser.add_argument(
        "--sample",
        metavar="FILE.npz",
        type=Path,
        help="a real request to profile and check with, instead of made-up values",
    )
    parser.add_argument("--force", action="store_true", help="replace files that exist in DIR")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from ..executor.backends.registry import find_backend
    from ..output_folder import PIPELINE_FILE
    from ..scheduler.graph import ModuleSpec
    from ..split.sample import read_sample
    from ..split.splitter import split_model

    # As a pipeline finds a model: from the Hub, its external weights come too.
    located = find_backend("onnx").locate(ModuleSpec("model", "onnx", args.model, "."))
    split = split_model(
        Path(located.target),
        args.output,
        stages=args.stages or 0,
        at=args.at or (),
        shapes=dict(args.shape),
        given=read_sample(args.sample) if args.sample else None,
        force=args.force,
        progress=lambda text: print(text, file=sys.stderr),
    )
    print(_report(split))
    print(f"wrote {args.output / PIPELINE_FILE}")


def _report(split: "Split") -> str:
    lines = ["part     nodes  compute ms  transfer ms  reads"]
    for part in split.parts:
        names = [str(value.name) for value in part.inputs]
        shown = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
        lines.append(
            f"{part.name:<8}{part.nodes:>6}{part.compute_s * 1e3:>12.2f}"
            f"{part.transfer_s * 1e3:>13.2f}  {shown} ({part.input_bytes / 1e3:,.0f} kB)"
        )
    lines.append(
        f"estimated throughput with a core for each part: {split.speedup:.2f} times "
        "the whole on one core"
    )
    lines.append(f"largest relative difference from the whole model: {split.difference:.2g}")
    if split.unchecked_outputs:
        lines.append(f"not compared, because random: {', '.join(split.unchecked_outputs)}")
    return "\n".join(lines)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    if not (match := re.fullmatch(r"(.+)=([0-9]+(?:x[0-9]+)*)?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like NAME=1x3x224x224")
    return match[1], tuple(map(int, match[2].split("x"))) if match[2] else ()
