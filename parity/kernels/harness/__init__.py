"""What runs inside a role's process. A report's harness hash covers exactly this folder."""
