"""The owner of a pipeline: admission, the request table, results and reloads."""
