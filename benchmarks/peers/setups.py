"""How a peer is configured for one workload."""

import json
from dataclasses import asdict, dataclass, fields


@dataclass(frozen=True)
class Setup:
    # Copies of each step that runs a model, and the threads of each copy.
    instances: int = 1
    threads: int = 1
    # The most requests that such a step joins.
    batch: int = 1
    # Tells glibc to keep large blocks instead of returning them to the kernel.
    keep_heap: bool = False
    # Ray Serve: the client calls the first replica, and not the proxy.
    # Triton: the sequence batcher's direct strategy, and not the oldest first.
    # LitServe: replies come by ZeroMQ, and not through a manager process.
    # Infinity: runs the model without fusing its operators first.
    # The floor on embed: the serving processes run the steps themselves.
    direct: bool = False
    # Ray Serve only: a stage's response goes to the next stage without being awaited.
    by_reference: bool = False

    def __str__(self) -> str:
        changed = [
            f"{field.name}={getattr(self, field.name)}".removesuffix("=True")
            for field in fields(self)
            if getattr(self, field.name) != field.default
        ]
        return " ".join(changed) or "plain"

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Setup":
        return cls(**json.loads(text))
