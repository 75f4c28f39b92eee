"""Puts modules in dependency order, and finds cycles."""

from collections.abc import Iterable, Mapping


def dependency_order(needs: Mapping[str, Iterable[str]]) -> tuple[list[str], list[list[str]]]:
    """The names, each after those it needs and otherwise as given; and cycles that share no name.

    In a cycle each name needs the next, and the last needs the first.
    """
    done: dict[str, None] = {}
    cycles: list[list[str]] = []
    for start in needs:
        if start in done:
            continue
        # A depth-first walk with a stack of its own: a chain may be thousands of modules long.
        path = [start]
        depths = {start: 0}
        pending = [iter(needs[start])]
        untold_from = 0
        while path:
            name = next(pending[-1], None)
            if name is None:
                pending.pop()
                del depths[path[-1]]
                done[path.pop()] = None
                untold_from = min(untold_from, len(path))
            elif name in depths:
                if depths[name] >= untold_from:
                    cycles.append(path[depths[name] :])
                    untold_from = len(path)
            elif name in needs and name not in done:
                depths[name] = len(path)
                path.append(name)
                pending.append(iter(needs[name]))
    return list(done), cycles
