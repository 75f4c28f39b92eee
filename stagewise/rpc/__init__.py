"""What the server and the client share: tensors and errors as they travel."""
