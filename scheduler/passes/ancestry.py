"""Which stages of a block must end before which. Sets of stages are bit masks by position."""

from ..plan import Block


def producers_of(block: Block) -> dict[str, int]:
    return {
        source: position for position, stage in enumerate(block.stages) for source in stage.writes
    }


def ancestors_of(block: Block) -> list[int]:
    producers = producers_of(block)
    masks: list[int] = []
    for stage in block.stages:
        mask = 0
        for source in stage.reads:
            if (producer := producers.get(source)) is not None:
                mask |= masks[producer] | 1 << producer
        masks.append(mask)
    return masks


def readers_of(block: Block) -> dict[str, int]:
    masks: dict[str, int] = {}
    for position, stage in enumerate(block.stages):
        for source in stage.reads:
            masks[source] = masks.get(source, 0) | 1 << position
    return masks
