"""Which error messages count as the same."""

import pytest

from parity.engines.base import with_log
from parity.review.policy.symptoms import normalize_message

TRACEBACK = 'Traceback (most recent call last):\n  File "{}", line {}, in main\n    {}\nKeyError: {!r}'
SAME = [
    ("no reply in 600 s", "no reply in 0.5 s"),
    ("[2026-01-02T03:04:05Z] error: pid 17 on 127.0.0.1:8080", "[2026-11-12T13:14:15Z] error: pid 9 on 10.0.0.2:41"),
    ("request cmpl-a8f3c2d9e1 failed at 0x7ffe", "request cmpl-fe01b77c42 failed at 0xc0de"),
    ("job a3f9c2d1-beef-4bcd-a123-0123456789ab failed", "job 0c1d2e3f-1a2b-4c3d-8e4f-abcdefabcdef failed"),
    ("cannot open '/tmp/tmpab_x/model.gguf'", "cannot open 'C:\\Users\\me\\model.gguf'"),
    ("warning: failed to lock memory\nerror: no kernel", "loading\nerror: no kernel"),
    (TRACEBACK.format("a.py", 3, "fail(x)", "rope"), TRACEBACK.format("b.py", 9, "y = run()", "rope")),
]
DIFFERENT = [
    ("CUDA out of memory", "SyntaxError: invalid syntax"),
    ("was killed by signal 9", "was killed by signal 11"),
    ("unsupported type bfloat16", "unsupported type int8"),
    ("unknown tensor\nexiting", "illegal instruction\nexiting"),
    (TRACEBACK.format("a.py", 3, "run()", "rope"), TRACEBACK.format("a.py", 3, "run()", "norm")),
]


@pytest.mark.parametrize(("one", "other"), SAME + DIFFERENT)
def test_only_what_varies_between_runs_is_ignored(one, other):
    same = normalize_message(with_log("the engine died", one)) == normalize_message(with_log("the engine died", other))
    assert same == ((one, other) in SAME)
