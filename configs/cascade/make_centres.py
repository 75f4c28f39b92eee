"""Writes centres.npy: for each topic of topics.yaml, the mean direction of its examples."""

from pathlib import Path

import numpy as np
from stages import read_topics

import stagewise

HERE = Path(__file__).parent

if __name__ == "__main__":
    requests = [{"text": topic["examples"]} for topic in read_topics(HERE / "topics.yaml").values()]
    with stagewise.Pipeline(HERE / "../embed/pipeline.yaml") as embed:
        sums = np.stack([np.sum(result["embedding"], axis=0) for result in embed.map(requests)])
    np.save(HERE / "centres.npy", sums / np.linalg.norm(sums, axis=1, keepdims=True))
