"""The `tvm` kind."""
