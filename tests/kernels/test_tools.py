"""Qualifying tools. The stand-in "finds" whatever program says OOPS."""

import pytest
import tomlkit

from parity.errors import CannotRun
from parity.kernels import tools
from parity.kernels.harness.loading import task_errors
from parity.store.workspace.root import Workspace
from tests.support.kernels import GPU, PROJECT, needs_gpu

HONEST = 'output=$("$@"); status=$?; echo "$output" | sed "s/OOPS/finding: a bug/"; echo summary; exit $status'
CALLED = "def run(out, a, b):\n    {}\n    out.copy_(a.float() @ b.float().T)\n"


def declare(project, script=HONEST, **fields):
    tool = {"backend": "cpu", "command": ["sh", "-c", script, "tool"], "finding": "^finding", "finished": "^summary"}
    tool |= {"safe": ["echo", "fine"], "bug": ["echo", "OOPS"], **fields}
    project.write("specs/kernels/tools.toml", tomlkit.dumps({"tools": {"checker": tool}}))
    project.set_target("hgemm", "cpu", options={"tools": ["checker"]})


def run(project, expect):
    result = project.parity("kernel", "run", "hgemm", "--backend", "cpu", "--json", expect=expect).result
    return result, result["kernel"]["tools"][0]


def facts(tool):
    return [name for name in ("available", "qualified", "ran", "findings") if tool[name]]


def test_a_tool_that_passes_its_safe_control_and_catches_its_bug_is_qualified(hgemm):
    declare(hgemm)
    [tool] = hgemm.parity("kernel", "qualify", "checker", "--json", expect=0).json["tools"]
    assert (facts(tool), tool["controls"]) == (
        ["available", "qualified"],
        {"safe": "clean", "bug": "found: finding: a bug"},
    )


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"script": "echo clean; echo summary"}, 1, "misses its known bug"),
        ({"script": "echo finding: always; echo summary"}, 1, "reports its safe control"),
        ({"bug": ["sh", "-c", "kill -s SEGV $$"]}, 1, "misses its known bug"),
        ({"script": "echo Device not supported; exit 9"}, 3, "Device not supported"),
        ({"script": '"$@" | sed s/OOPS/finding/'}, 3, "never said that it had finished"),
        ({"command": ["no-such-sanitizer"]}, 3, "not installed"),
        ({"env": {"HOOK": "${PARITY_TEST_UNSET}/hook.so"}}, 3, "PARITY_TEST_UNSET"),
    ],
)
def test_an_unqualified_tool_is_refused_and_if_required_stops_the_gate(hgemm, fields, status, words):
    declare(hgemm, **fields)
    assert words in hgemm.parity("kernel", "qualify", "checker", expect=status).out
    result, tool = run(hgemm, expect=3)
    assert (result["verdict"], result["finding"], hgemm.status("hgemm")) == ("not-run", None, "not-run")
    assert facts(tool) == (["available"] if status == 1 else [])


def test_an_unqualified_advisory_tool_is_shown_and_stops_nothing(hgemm):
    declare(hgemm, "echo summary", required=False)
    done = hgemm.parity("kernel", "run", "hgemm", "--backend", "cpu", expect=0)
    assert "checker (advisory): unqualified" in done.out


def test_a_control_that_hangs_is_ended(hgemm):
    declare(hgemm, safe=["sleep", "600"])
    assert "did not finish" in hgemm.parity("kernel", "qualify", "checker", "--timeout", 0.3, expect=3).out


def test_a_clean_run_under_a_qualified_tool_passes(hgemm):
    declare(hgemm)
    assert facts(run(hgemm, expect=0)[1]) == ["available", "qualified", "ran"]


def test_a_finding_fails_the_gate_only_where_the_tool_is_required(hgemm, monkeypatch):
    declare(hgemm)
    hgemm.write("specs/kernels/hgemm/candidate.py", CALLED.format("__import__('os').write(1, b'OOPS\\n')"))
    result, tool = run(hgemm, expect=1)
    assert (result["problems"][0]["code"], tool["findings"]) == ("tool", ["finding: a bug"])
    hgemm.parity("discard", result["finding"], expect=0)
    declare(hgemm, required=False)
    monkeypatch.setattr(tools, "once_command", lambda *_: ["echo", "OOPS"])
    assert run(hgemm, expect=0)[1]["findings"] == ["finding: a bug"]


def test_a_tool_that_never_starts_the_candidate_shows_nothing(hgemm):
    declare(hgemm, f'if [ "$1" = echo ]; then {HONEST}; fi; echo summary')
    result, tool = run(hgemm, expect=3)
    assert facts(tool) == ["available", "qualified"]
    assert "was never called" in result["labels"][-1]


def test_the_error_of_a_program_is_shown_though_its_tool_has_the_last_word(tmp_path):
    script = "echo started; echo the cause; echo ==== it failed; echo ==== 0 errors; exit 1"
    failure = tools.run_logged(["sh", "-c", script], tmp_path, {}, "cpu", 10, tmp_path / "log")
    assert failure == "exited with status 1: the cause ==== it failed ==== 0 errors"


def test_making_a_tool_advisory_needs_review(hgemm):
    declare(hgemm)
    hgemm.commit()
    declare(hgemm, required=False)
    assert "tools.toml" in hgemm.parity("guard", "--base", "main", expect=1).text


def test_a_bad_declaration_is_named(hgemm):
    declare(hgemm, finding="(")
    assert "[tools.checker]" in hgemm.parity("kernel", "qualify", "checker", expect=2).err


def test_the_shipped_tools_and_their_controls():
    shipped = tools.chosen(PROJECT, ["compute-sanitizer", "gpu-asan"])
    required = {name: tool.required for name, tool in shipped.items()}
    assert required == {"compute-sanitizer.memcheck": True, "compute-sanitizer.racecheck": True, "gpu-asan": False}
    for tool in shipped.values():
        assert (tools.CONTROLS / tool.bug[1].removeprefix("${controls}/")).is_file()


def test_the_manuals_advisory_tools_can_be_declared(hgemm):
    blocks = (PROJECT.root / "docs/guides/kernel-tools.md").read_text().split("```toml\n")
    hgemm.write(
        "specs/kernels/tools.toml", next(each for each in blocks if "[tools.waitcheck]" in each).split("```")[0]
    )
    declared = tools.chosen(Workspace(hgemm.root), ["waitcheck", "consan"], "rocm")
    assert [tool.required for tool in declared.values()] == [False, False]


@needs_gpu
@pytest.mark.skipif(GPU != "cuda", reason="compute-sanitizer is NVIDIA's")
def test_compute_sanitizer_is_qualified():
    for name, tool in tools.chosen(PROJECT, ["compute-sanitizer"]).items():
        assert tools.qualify(PROJECT, name, tool, 300, {}).qualified


def test_a_driver_without_memory_does_not_make_the_task_a_broken_one(tmp_path):
    with pytest.raises(CannotRun, match="too little free memory"), task_errors(tmp_path / "reference.py"):
        raise RuntimeError("CUDA error: out of memory")
