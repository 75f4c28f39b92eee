"""The gRPC protocol and its generated stubs."""
