"""Running a transformers model that a user's function has patched, usually to call a kernel row's candidate.

`engine` starts `worker`, which applies the patch and decodes while `calls` watches what runs. `proof` decides whether
that is enough for a pass, and says which files such a pass rests on.
"""
