"""The colours of results on a terminal, as rich styles by pattern. Only a real pass is ever green."""

RUN_STYLES = {
    r"^PASS\b": "bold green",
    r"^(?:FAIL|ERROR)\b": "bold red",
    r"^(?:NOT-RUN|STALE)\b": "bold yellow",
    r"^  (?:note|inconclusive|NOT SAVED):.*": "yellow",
    r"(?<=^  [a-z ]{10})pass\b": "green",
    r"(?<=^  [a-z ]{10})fail\b": "bold red",
    r"^    actual  ": "red",
    r"(?<=^  next: ).*": "bold cyan",
    r"^  (?:ran:|receipt|only experimenting\?) .*": "dim",
    r"^row \S+ is failing": "red",
}

STATUS_STYLES = {
    r"^\S+: passing|^  \S+  +passing(?=  )": "green",
    r"^\S+: failing|^  \S+  +failing\b": "bold red",
    r"^\S+: stale|^  \S+  +stale(?=  )": "yellow",
    r"(?<=^      )parity .*": "bold cyan",
}
