"""Which stages of a block must end before which. Sets of stages are bit masks by position."""

from ..plan import Block


def producers_of(block: Block) -> dict[str, int]:
    return {
        source: position for position, stage in enumerate(block.stages) for source in stage.writes
    }


def ancestors_of(block: Block) -> list[int]:
    """A stage that reads a stream as it comes runs beside its source, and not after it."""
    producers, streams = producers_of(block), block.streams()
    masks: list[int] = []
    for stage in block.stages:
        head, mask = stage.head, 0
        ports = head.inputs if stage.body else (*head.for_each, *head.iterate)
        live = streams.intersection(source for port in ports for source in head.inputs[port])
        for source in stage.reads:
            if (producer := producers.get(source)) is not None:
                mask |= masks[producer] | (source not in live) << producer
        masks.append(mask)
    return masks


def readers_of(block: Block) -> dict[str, int]:
    masks: dict[str, int] = {}
    for position, stage in enumerate(block.stages):
        for source in stage.reads:
            masks[source] = masks.get(source, 0) | 1 << position
    return masks
