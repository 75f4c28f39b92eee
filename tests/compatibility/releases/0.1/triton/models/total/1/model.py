import triton_python_backend_utils as pb_utils


class TritonPythonModel:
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

        x, bonus = read("x"), read("bonus")
        x *= 2
        return {"sum": x.sum(axis=1) + (0 if bonus is None else bonus[:, 0])}
