import json

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.letter = config["parameters"]["letter"]["string_value"].encode()
        port = pb_utils.get_output_config_by_name(config, "counts")
        self.dtype = pb_utils.triton_string_to_numpy(port["data_type"])
        assert (port["dims"], config["max_batch_size"]) == ([2], 8)
        assert (args["model_name"], args["model_version"]) == ("count", "1")
        assert args["model_repository"].endswith("/count")
        pb_utils.Logger.log_info("ready")

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        def read(name):
            tensor = pb_utils.get_input_tensor_by_name(request, name)
            return None if tensor is None else tensor.as_numpy()

        try:
            outputs = self.compute(read, request)
        except ValueError as error:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error)))
        return pb_utils.InferenceResponse([pb_utils.Tensor(*each) for each in outputs.items()])

    def compute(self, read, request):

        for text in read("text"):
            if text == b"fail":
                raise ValueError("told to fail")
        from letters import count

        return {
            "counts": np.array([[len(t), count(t, self.letter)] for t in read("text")], self.dtype)
        }
