"""The floor with no server: the steps, called one after another in one process.

With `batch`, the sentences are sorted by length beforehand, so that batches need almost no
padding. A server cannot do that, since it sees only the requests that are in flight.
"""

import random

import numpy as np

from .steps import only, steps_of
from .turns import take_turns
from .workload import Array, assignment


def main() -> None:
    workload, setup = assignment()
    functions = [step.build() for step in steps_of(workload, setup)]

    def call(request: Array) -> Array:
        batch = [{workload.input: row} for row in request[:, None]]
        for function in functions:
            batch = function(batch)
        return only(batch[0]) if len(batch) == 1 else np.concatenate([*map(only, batch)])

    if setup.batch == 1:
        return take_turns(workload, call)
    requests, answers = np.concatenate(workload.requests()), np.concatenate(workload.answers())
    tokens = functions[0]([{workload.input: row} for row in requests[:, None]])
    batches = np.argsort([each["ids"].size for each in tokens]).reshape(-1, setup.batch)
    cases = [(requests[batch], answers[batch]) for batch in batches]
    random.Random(0).shuffle(cases)
    return take_turns(workload, call, cases=cases, rows=setup.batch)


if __name__ == "__main__":
    main()
