"""The operating system: files, processes, git and the machine itself."""
