"""The steps behind each command, joining the packages below."""
