"""RapidOCR, one page after another. It resizes pages and lines as the OCR example does."""

import numpy as np
from rapidocr import RapidOCR

from .turns import take_turns
from .workload import assignment


def main() -> None:
    workload, setup = assignment()
    threads = {"EngineConfig.onnxruntime.intra_op_num_threads": setup.threads}
    read = RapidOCR(params={"Global.log_level": "error", **threads})
    take_turns(workload, lambda page: np.array(read(page.item()).txts, object))


if __name__ == "__main__":
    main()
