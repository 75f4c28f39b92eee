"""What comes from the operating system: cores and memory, files, sockets, child processes."""
