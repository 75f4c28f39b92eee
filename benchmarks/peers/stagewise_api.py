"""The pipeline file given as the argument, through `stagewise.Pipeline`."""

import sys

import stagewise

from .turns import take_turns
from .workload import assignment


def main() -> None:
    workload, _ = assignment()
    with stagewise.Pipeline(sys.argv[1]) as pipeline:
        take_turns(
            workload,
            lambda request: pipeline.run({workload.input: request}),
            lambda ticket: pipeline.get_output(ticket)[workload.output],
        )


if __name__ == "__main__":
    main()
