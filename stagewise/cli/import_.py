"""`stagewise import`: writes a pipeline from a Triton ensemble or a TVM pipeline."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from .options import Subparsers, hide_tokens

if TYPE_CHECKING:
    from ..importers.draft import Draft


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "import",
        help="write a pipeline from a Triton ensemble or a TVM pipeline",
        description="Writes DIR/pipeline.yaml, and lists whatever it cannot carry over.",
    )
    systems = parser.add_subparsers(title="systems", metavar="SYSTEM", required=True)

    triton = systems.add_parser("triton", help="a model in a Triton model repository")
    triton.add_argument("repository", metavar="REPO", type=Path)
    triton.add_argument("--model", metavar="NAME", required=True, help="the ensemble to import")
    triton.add_argument(
        "--python",
        choices=("adapt", "remote"),
        default="adapt",
        help="run Python-backend steps here where they fit the adapter (the default), "
        "or leave them all on Triton",
    )
    triton.add_argument(
        "--remote",
        metavar="HOST:PORT",
        help="Triton's gRPC address, for steps that stay on it "
        "(default: the pipeline reads TRITON_ADDRESS)",
    )
    triton.set_defaults(run=_run_triton)

    tvm = systems.add_parser("tvm", help="the configuration of TVM's pipeline executor")
    tvm.add_argument(
        "config", metavar="CONFIG", type=Path, help="pipeline_config, or the folder that holds it"
    )
    tvm.add_argument(
        "--models",
        metavar="A.onnx,B.onnx",
        required=True,
        help="an ONNX file for each module, in the order of mod_idx",
    )
    tvm.set_defaults(run=_run_tvm)

    for system in (triton, tvm):
        system.add_argument("-o", "--output", metavar="DIR", type=Path, required=True)
        system.add_argument("--force", action="store_true", help="replace files that exist in DIR")


def _run_triton(args: argparse.Namespace) -> None:
    from ..importers.triton.ensemble import import_triton
    from ..importers.triton.modules import Choices

    hide_tokens()
    choices = Choices(args.remote, python_is_remote=args.python == "remote")
    _finish(import_triton(args.repository, args.model, args.output, choices), args)


def _run_tvm(args: argparse.Namespace) -> None:
    from ..importers.tvm import import_tvm

    models = [Path(name) for name in args.models.split(",") if name]
    _finish(import_tvm(args.config, models, args.output), args)


def _finish(draft: "Draft", args: argparse.Namespace) -> None:
    draft.write(args.output, force=args.force)
    if draft.losses:
        print("not carried over:", *draft.losses, sep="\n  - ", file=sys.stderr)
    for name in sorted([*draft.files, *draft.binary_files]):
        print(f"wrote {args.output / name}")
