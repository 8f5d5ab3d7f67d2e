import hashlib
import shlex
import signal
import time
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest

from testkit.models import END
from tests.support.engines import SCRIPTED, identity, noted, problems, run, scripted, survivors
from tests.support.team import ROW

GGUF, OTHER = "a" * 64, "b" * 64
LOG = "fork_sleeper(); print('the last words', file=sys.stderr, flush=True)\n"


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def wrapper(project):
    """An executable in the workspace that starts the scripted engine."""
    script = project.write("build/engine", f"#!/bin/sh\nexec {shlex.join(scripted(project)['command'])}\n")
    script.chmod(0o755)
    return script


def test_a_right_engine_passes_and_is_asked_in_the_documented_form(project):
    result = run(project, expect=0, **scripted(project))
    prompts = [{"ids": prompt["prompt_ids"], "max_new_tokens": 8} for prompt in project.oracle(ROW)["prompts"]]
    assert noted(project, "requests") == [{"prompts": prompts, "top_k": 10, "eos_ids": [END]}]
    assert result["weights"] == "unverified" and "weights unverified" in result["labels"]
    assert identity(project, result)["executables"][SCRIPTED.name] == sha256(SCRIPTED)
    assert not survivors(project)


def test_the_executable_and_the_libraries_beside_it_are_hashed(project):
    script, library = wrapper(project), project.write("build/libengine.so.1", "kernels")
    project.write("build/library.txt", "no code")
    result = run(project, expect=0, engine="command", command=["./build/engine"])
    assert identity(project, result)["executables"] == {"engine": sha256(script), "libengine.so.1": sha256(library)}


def test_one_process_serves_every_batch(project):
    run(project, expect=0, batch_size=1, **scripted(project))
    assert (len(noted(project, "requests")), len(noted(project, "pids"))) == (3, 1)


@pytest.mark.parametrize("ending", ["'\\n'", "''", "'\\r\\n\\r\\n'"])
def test_an_engine_that_exits_after_each_reply_is_started_again(project, ending):
    run(project, expect=0, batch_size=1, **scripted(project, f"print(json.dumps(reply), end={ending}); sys.exit()"))
    assert len(noted(project, "pids")) == 3 and not survivors(project)


@pytest.mark.parametrize(
    ("act", "code", "words"),
    [
        ("sys.exit(3)", "crash", "exited with status 3"),
        ("sys.exit(0)", "crash", "status 0 without replying"),
        ("os.kill(os.getpid(), 9)", "crash", "signal 9"),
        ("reply['error'] = 'out of memory'", "crash", "out of memory"),
        ("time.sleep(600)", "timeout", "no reply in 1 s"),
        ("while True: sys.stdout.write('x' * 65536)", "flood", "flooded"),
        ("while True: sys.stdout.write('\\n' * 65536)", "flood", "flooded"),
        ("print('loading the model')", "malformed", "logs belong on stderr"),
        ("os.write(1, b'\\xff\\xfe\\n')", "malformed", "not JSON"),
        ("print('[' * 100000)", "malformed", "not JSON"),
        ("print('[]')", "malformed", "Expected `object`"),
        ("reply.clear()", "malformed", "no `outputs`"),
        ("first['ids'][0] = 1.5", "malformed", "outputs[0].ids[0]"),
        ("first['ids'][0] = True", "malformed", "outputs[0].ids[0]"),
        ("first['logprobs'].pop()", "malformed", "8 IDs, but log-probabilities for 7"),
        ("reply['artifacts'] = {'model': 'abc'}", "malformed", "artifacts"),
        ("reply['runtime'] = {'notes': 'x' * 99999}", "malformed", "16 KB"),
        ("outputs.pop()", "missing-output", "2 outputs for 3 prompts"),
        ("first['ids'].pop(); first['logprobs'].pop()", "short-output", "7 of 8"),
        ("first['ids'] += [1]; first['logprobs'] += [[]]", "long-output", "9 tokens"),
        ("first['ids'][2] = 257", "bad-id", "ID 257"),
        ("first['ids'][2] = 10**30", "bad-id", "outside any vocabulary"),
        ("first['logprobs'][2][1][0] = -1", "bad-id", "ID -1"),
        ("first['logprobs'][2][9][1] = float('nan')", "non-finite", "NaN"),
        ("first['logprobs'][2][9][1] = float('-inf')", "non-finite", "infinite"),
        ("first['logprobs'][2][9][1] = None", "non-finite", "NaN"),
        ('print(\'{"outputs": [{"ids": [1], "logprobs": [[[1, -nan]]]}]}\')', "non-finite", "nan"),
    ],
)
def test_misbehaviour_fails_with_its_cause_and_the_end_of_stderr(project, act, code, words):
    result = run(project, expect=1, timeout=1 if code == "timeout" else 60, **scripted(project, LOG + act))
    assert words in problems(result)[code] and "the last words" in problems(result)[code]
    assert len(noted(project, "pids")) == 2 and not survivors(project)


@pytest.mark.parametrize(
    ("at_exit", "code"),
    [("os.abort()", "crash"), ("print('{}')", "malformed"), ("time.sleep(600)", "timeout")],
)
def test_misbehaviour_after_the_last_reply_fails(project, at_exit, code):
    result = run(project, expect=1, timeout=2 if code == "timeout" else 60, **scripted(project, "", at_exit))
    assert list(problems(result)) == [code] and not survivors(project)


def test_a_talkative_stderr_does_not_block_the_engine(project):
    run(project, expect=0, **scripted(project, "sys.stderr.write('x' * 5_000_000)"))


def test_log_probabilities_are_needed_unless_the_target_says_otherwise(project):
    target = scripted(project, "for each in outputs: del each['logprobs']")
    assert "no-logprobs" in problems(run(project, expect=1, **target))
    assert "IDs only" in run(project, expect=0, logprobs=False)["labels"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["./build/missing"], "Build it first"),
        (["no-such-engine"], "not on PATH"),
        (["engine --parity"], "No shell splits it"),
        (["./answers.json"], "not executable"),
    ],
)
def test_a_command_that_cannot_start_is_not_run(project, command, words):
    assert words in run(project, expect=3, **scripted(project) | {"command": command})["reason"]


def test_a_target_without_a_usable_command_is_bad_input(project):
    assert "needs a `command`" in run(project, expect=2, engine="command")["reason"]
    assert "null byte" in run(project, expect=2, **scripted(project, "\0"))["reason"]


def test_only_a_first_reply_can_say_that_the_engine_cannot_run_here(project):
    target = scripted(project, "reply['unavailable'] = 'no ROCm device'")
    assert "no ROCm device" in run(project, expect=3, **target)["reason"]
    later = "if os.path.exists('served'): reply['unavailable'] = 'gone'\nopen('served', 'w')"
    assert "gone" in problems(run(project, expect=1, batch_size=1, **scripted(project, later)))["crash"]


def test_arguments_environment_and_runtime_arrive_as_they_are(project, tiny_model):
    act = (
        "reply['runtime'] = {'said': '$HOME; *', 'mode': os.environ['MODE'], 'weights': '{weights}', 'platform': 'M4'}"
    )
    ran = identity(project, run(project, expect=0, env={"MODE": "fast"}, **scripted(project, act)))
    assert ran["runtime"] == {"said": "$HOME; *", "mode": "fast", "weights": str(tiny_model), "platform": "M4"}
    assert ran["platform"] == "m4"


@pytest.mark.parametrize(
    ("device", "backend", "status"),
    [("cpu", "rocm", 1), ("cuda:0", "cpu", 1), ("hip", "cuda", 1), ("cuda:0", "rocm", 0)],
)
def test_another_device_than_the_one_named_fails(project, device, backend, status):
    target = scripted(project, f"reply['runtime'] = {{'device': '{device}'}}")
    result = run(project, expect=status, backend=backend, **target)
    assert list(problems(result)) == ["wrong-device"] * status and "device unverified" not in result["labels"]


def test_a_gpu_that_the_engine_does_not_show_is_labelled(project, monkeypatch):
    monkeypatch.setattr("parity.store.host.machine.DEVICE_NODES", {"rocm": "/dev/null"})
    assert "device unverified" in run(project, expect=0, backend="rocm", **scripted(project))["labels"]


@pytest.mark.parametrize(
    ("declared", "shown", "weights"),
    [
        ({}, {"model.safetensors": "WEIGHTS"}, "verified"),
        ({}, {"/models/renamed.safetensors": "WEIGHTS"}, "verified"),
        ({}, {"config.json": "CONFIG"}, "unverified"),
        ({}, {"model.gguf": GGUF}, "unverified"),
        ({}, {"/models/model.safetensors": OTHER}, "wrong"),
        ({}, {"model.safetensors": "WEIGHTS", "config.json": OTHER}, "wrong"),
        ({"model.gguf": GGUF}, {}, "unverified"),
        ({"model.gguf": GGUF}, {"model.gguf": GGUF.upper()}, "verified"),
        ({"model.gguf": GGUF, "draft.gguf": OTHER}, {"model.gguf": GGUF}, "unverified"),
        ({"model.gguf": GGUF}, {"model.gguf": OTHER}, "wrong"),
        ({"model.gguf": GGUF}, {"another.gguf": OTHER}, "wrong"),
    ],
)
def test_weights_are_verified_only_where_the_engine_shows_them(project, declared, shown, weights):
    pinned = tomllib.loads(project.read(f"models/{ROW}.toml"))["model"]["files"]
    hashes = {"WEIGHTS": pinned["model.safetensors"], "CONFIG": pinned["config.json"]}
    act = f"reply['artifacts'] = { {name: hashes.get(digest, digest) for name, digest in shown.items()} }"
    result = run(project, expect=int(weights == "wrong"), artifacts=declared, **scripted(project, act))
    assert result["weights"] == weights
    assert list(problems(result)) == ["wrong-weights"] * (weights == "wrong")


def test_a_declared_file_on_the_command_line_can_fail_but_not_verify(project):
    wrapper(project)
    declared = {"model.gguf": sha256(project.write("model.gguf", "weights"))}
    target = {"engine": "command", "command": ["./build/engine", "--model=model.gguf"], "artifacts": declared}
    assert run(project, expect=0, **target)["weights"] == "unverified"
    project.write("model.gguf", "other weights")
    assert run(project, expect=1)["weights"] == "wrong"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_engine_dies_with_parity(project, ending):
    project.set_target(ROW, "mine", **scripted(project, "fork_sleeper(); open('busy', 'w'); time.sleep(600)"))
    heed_interrupts = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler)}
    parity, deadline = project.spawn("run", ROW, "--target", "mine", **heed_interrupts), time.monotonic() + 60
    while not (project.root / "busy").exists():
        assert parity.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    parity.send_signal(ending)
    assert "Traceback" not in parity.communicate()[1] and parity.returncode != 0
    while running(project):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running(project):
    """After SIGKILL nobody is left to reap, so a zombie counts as gone."""
    for pid in noted(project, "pids"):
        with suppress(FileNotFoundError, ProcessLookupError):
            if ") Z " not in Path(f"/proc/{pid}/stat").read_text():
                return True
    return False
