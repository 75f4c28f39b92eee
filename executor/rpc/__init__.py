"""What the server, the client and `remote` share: channels, tensors on the wire, statuses."""
