"""An input may be absent only where its parameter has a default."""

from stagewise.importers.triton.steps import PythonModel


class StepTotal(PythonModel):
    def __call__(self, /, bonus=None, **required):
        return super().__call__(bonus=bonus, **required)
