"""What parity keeps and where: typed records, the workspace, the ledger, and this machine's files and git."""
