"""The code that runs inside a role's process. A report's harness hash covers exactly this folder."""
