"""Does Stagewise stay right, and flat in memory, under faults and over time? Linux only.

    python benchmarks/chaos.py [--only streams,sessions]

requests  over gRPC, while workers are killed, the server is paused and descriptors run out
streams   through three workers that are killed
sessions  with `state`, and then with `stateful: session`, while workers are killed
endless   the memory of endless streams, with a fast reader and a stalled one
idle      the CPU time and the memory of idle sessions

Exits with 1 on any fault.
"""

import argparse
import sys

from compare import names_from
from endurance.endless import check_endless
from endurance.idle import check_idle
from endurance.kills import check_sessions, check_streams
from endurance.requests import check_requests

CHECKS = {
    "requests": check_requests,
    "streams": check_streams,
    "sessions": check_sessions,
    "endless": check_endless,
    "idle": check_idle,
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", type=names_from(CHECKS), default=list(CHECKS), help=", ".join(CHECKS))
    add("--requests", type=int, default=100_000)
    add("--streams", type=int, default=1000)
    add("--sessions", type=int, default=1000, help="`idle` compares this many with ten times more")
    add("--kills", type=int, default=100, help="for each pipeline")
    add("--pauses", type=int, default=10)
    add("--shortages", type=int, default=10)
    add("--seconds", type=float, default=600, help="how long `endless` lasts")
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    has_failed = False
    for name in args.only:
        print(f"## {name}", flush=True)
        faults = CHECKS[name](args)
        print(", ".join(f"{count} {fault}" for fault, count in faults.items()), flush=True)
        has_failed |= any(faults.values())
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
