"""The part of `sys.path` that Stagewise's own child processes inherit."""

import sys

# Ends an entry that is there for one pipeline's modules, and that no other pipeline may see.
PIPELINE_MARK = "/./"


def inherited_path() -> list[str]:
    return [entry for entry in map(str, sys.path) if not entry.endswith(PIPELINE_MARK)]
