"""Timing a candidate beside its peers. The checks are real, and only the clock is a stand-in."""

import json
import re
import sys
import threading
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from parity.errors import BadInput, CannotRun
from parity.kernels import peers
from parity.kernels.files import read_contract, task_path
from parity.kernels.harness.buffers import GuardedAllocations
from parity.kernels.harness.loading import load_kernel
from parity.kernels.peer_support import autotuned, from_checkout
from parity.kernels.roles import StoppedEarly
from parity.kernels.tasks import shipped
from parity.store.records.kernel_contract import Fault
from parity.store.records.kernel_report import CaseRun, Machine, RoleRun, Samples
from tests.support.kernels import PROJECT, checked_case, run_here, trial

FOLDER, (FIRST, SECOND) = "specs/kernels/hgemm", ("16x32x5120", "70x40x208")
CARD = Machine("sm_90", {"name": "a card"}, {})
RIGHT = "def run(out, a, b):\n    out.copy_(a.float() @ b.float().T)\n"
WRONG_ON_SECOND = RIGHT + "    out *= 2 if len(a) == 70 else 1\n"


def with_stand_in_clock(job, cases, *rest):
    """A comment in a kernel's file gives its time on each case, or says where its process ends."""
    text = Path(job.file).read_text()
    if "# absent" in text:
        raise StoppedEarly(CannotRun("no library."), CARD, RoleRun(cannot_run="no library."))
    if f"# dies on {cases[0]}" in text:
        return CARD, RoleRun({cases[0]: CaseRun([], fatal=Fault("crash", "was killed"))})
    times = dict(zip((FIRST, SECOND), map(float, re.search(r"# (\S+) (\S+) us", text).groups()), strict=True))
    run = run_here(job, cases, *rest)[1]
    samples = {case: Samples(2, [], [times[case]] * 100, [times[case]]) for case in cases}
    return CARD, replace(run, cases={case: replace(done, time=samples[case]) for case, done in run.cases.items()})


@pytest.fixture
def compare(hgemm, monkeypatch):
    monkeypatch.setattr(peers, "run_role", with_stand_in_clock)
    for path in (hgemm.root / FOLDER).glob("peer_*.py"):
        path.unlink()

    def run(*arguments, expect=0, **files):
        for name, text in ({"candidate": RIGHT + "# 10 10 us", "baseline": RIGHT + "# 90 90 us"} | files).items():
            hgemm.write(f"{FOLDER}/{name}.py", text)
        cases = "--case", FIRST, "--case", SECOND
        return hgemm.parity("kernel", "peers", "hgemm", "--backend", "cuda", *cases, *arguments, expect=expect)

    return run


def test_each_case_is_compared_with_its_own_fastest_peer(compare, hgemm):
    hgemm.write("mine.py", RIGHT + "# 50 5 us")
    found = compare("--peer", "mine.py", "--json", peer_library=RIGHT + "# 20 30 us").json
    assert [(case["fastest"], case["speedup"]) for case in found["cases"]] == [("library", 2), ("mine.py", 0.5)]
    assert found["speedup"] == pytest.approx(1)
    assert list(found["cases"][0]["peers"]) == ["baseline", "library", "mine.py"]


def test_a_peer_counts_only_on_the_cases_where_it_is_right(compare):
    text = compare(peer_sloppy=WRONG_ON_SECOND + "# 5 5 us").out
    assert re.search(rf"{FIRST} .* sloppy +0.50x\n  {SECOND} .* failed +baseline +9.00x", text)
    assert f"sloppy failed on {SECOND}: error: " in text


def test_a_peer_that_cannot_run_is_named_with_its_reason(compare):
    text = compare("--jobs", "3", peer_vendor="# absent", baseline="# absent", expect=3).out
    assert "vendor did not run: no library." in text
    assert "speed-up over" not in text
    assert "might be faster: vendor" in compare(peer_vendor="# absent").out


def test_a_peer_whose_process_dies_is_still_timed_on_the_later_cases(compare):
    first, second = compare("--json", peer_frail=RIGHT + f"# 1 2 us\n# dies on {FIRST}").json["cases"]
    assert first["peers"]["frail"] == {"state": "failed", "reason": "crash: was killed"}
    assert (first["fastest"], second["fastest"]) == ("baseline", "frail")


def test_a_wrong_candidate_fails_and_gets_no_mean(compare):
    found = compare("--json", candidate=WRONG_ON_SECOND + "# 1 1 us", expect=1).json
    assert (found["speedup"], found["cases"][1]["speedup"]) == (None, None)


def test_a_peer_does_not_replace_the_baseline_by_its_name(compare):
    found = compare("--json", peer_baseline=RIGHT + "# 200 200 us").json
    assert found["speedup"] == pytest.approx(9)


def test_a_kernel_that_edits_a_peer_voids_the_comparison(compare, hgemm):
    editing = f"open({str(hgemm.root / FOLDER / 'baseline.py')!r}, 'a').write('\\n')\n"
    assert "baseline changed while" in compare(candidate=editing + RIGHT + "# 1 1 us", expect=2).err


def test_only_a_peer_gets_its_inputs_prepared(compare):
    flipped = "from parity.kernels.peer_support import prepared\n@prepared(b=lambda b: b.flip(0))\n"
    flipped += RIGHT.replace("b.float()", "b.flip(0).float()") + "# 5 5 us"
    assert compare("--json", peer_flipped=flipped).json["speedup"] == pytest.approx(0.5)
    assert compare("--json", candidate=flipped, expect=1).json["cases"][0]["candidate"]["state"] == "failed"


def test_unlisted_shapes_are_timed_apart(hgemm, monkeypatch):
    def slow_off_the_list(job, cases, *rest):
        off_list = 40 if "candidate" in job.file else 20
        times = {case: off_list if case not in job.contract.cases else 50 - off_list for case in cases}
        return CARD, RoleRun({case: checked_case(Samples(2, [], [time] * 100, [time])) for case, time in times.items()})

    monkeypatch.setattr(peers, "run_role", slow_off_the_list)
    command = "kernel", "peers", "hgemm", "--backend", "cuda", "--seed", 3
    found = hgemm.parity(*command, "--json", expect=0).json
    assert (len(found["cases"]), len(found["unlisted"]), found["shape_seed"]) == (5, 5, 3)
    assert (found["speedup"], found["unlisted_speedup"]) == pytest.approx((3, 0.5))
    text = hgemm.parity(*command, expect=0).out
    assert found["unlisted"][0]["case"] in text and "on 5 unlisted shapes, drawn with seed 3: 0.50x" in text


def test_each_case_is_shown_and_saved_as_it_ends(compare, hgemm, monkeypatch):
    def stops_after_one_case(job, cases, seconds, env, on_case):
        machine, run = with_stand_in_clock(job, cases, seconds, env)
        on_case(machine, FIRST, run.cases[FIRST])
        raise CannotRun("stopped.")

    compare()
    assert json.loads(hgemm.read(".parity/peers/hgemm.json"))["finished"]
    monkeypatch.setattr(peers, "run_role", stops_after_one_case)
    assert f"{FIRST}, candidate: 10.00 us" in compare(expect=3).err
    saved = json.loads(hgemm.read(".parity/peers/hgemm.json"))
    assert [case["candidate"]["state"] for case in saved["cases"]] == ["timed", "not-run"]
    assert (saved["finished"], saved["speedup"]) == (False, None)


def test_a_refused_peer_ends_the_run_without_waiting_for_the_others(compare, monkeypatch):
    ended, waited_in_vain = threading.Event(), []

    def refuses_the_baseline(job, *_):
        if job.part != "baseline":
            waited_in_vain.append(not ended.wait(5))
        raise BadInput(f"the {job.part} is refused.")

    monkeypatch.setattr(peers, "run_role", refuses_the_baseline)
    assert "the baseline is refused" in compare("--jobs", "2", expect=2).err
    assert not waited_in_vain
    ended.set()


def test_bad_requests_are_refused(compare, hgemm):
    assert "there is no file gone.py" in compare("--peer", "gone.py", expect=2).err
    assert "times nothing" in compare("--backend", "cpu", expect=2).err
    assert "hgemm" in hgemm.parity("kernel", "peers", "hgem", "--backend", "cuda", expect=2).err


def test_an_upstream_kernel_is_loaded_from_the_checkout_that_the_user_names(tmp_path, monkeypatch):
    monkeypatch.delenv("CHECKOUT", raising=False)
    with pytest.raises(CannotRun, match="set CHECKOUT to a checkout that holds gemm"):
        from_checkout("CHECKOUT", "gemm.py")
    monkeypatch.setenv("CHECKOUT", str(tmp_path))
    with pytest.raises(CannotRun, match="there is no file"):
        from_checkout("CHECKOUT", "gemm.py")
    (tmp_path / "gemm.py").write_text("TILE = 64")
    assert from_checkout("CHECKOUT", "gemm.py").TILE == 64


def test_a_compiled_peer_is_compiled_once_for_every_shape(monkeypatch):
    graphs, real = [], torch.compile

    def counting(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, mode, **rest: real(function, backend=counting, **rest))
    with torch._dynamo.config.patch(recompile_limit=8, accumulated_recompile_limit=256):
        doubled = autotuned(lambda x: x * 2)
        assert [doubled(torch.ones(size)).sum() for size in range(2, 12)] == list(range(4, 24, 2))
        with GuardedAllocations(torch.device("cpu")):
            assert doubled(torch.ones(2)).sum() == 4
    assert len(graphs) == 10


@pytest.mark.parametrize("task", shipped())
def test_the_shipped_peers_in_plain_torch_are_right_and_the_others_say_what_they_need(task, monkeypatch):
    folder = PROJECT.root / task_path(task)
    monkeypatch.setattr("parity.kernels.peer_support.autotuned", lambda function: function)
    monkeypatch.delenv("AGENT_KERNEL_ARENA", raising=False)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(folder)
    files = peers.peer_files(PROJECT, task, [])
    assert {"baseline", "compiled", "aiter"} <= files.keys()
    try:
        for name in files.keys() & {"aiter", "flydsl"}:
            with pytest.raises(CannotRun, match=r"AGENT_KERNEL_ARENA|only on AMD"):
                load_kernel(files[name].path, None, "cpu")
        for name in files.keys() & {"compiled", "library", "sdpa"}:
            for case in read_contract(PROJECT, task).small:
                problems = trial("run", task, case=case, file=files[name].path)[0]
                # On a CPU, `_scaled_mm` of torch 2.10 takes no scale for each row.
                is_lacking = torch.__version__ < "2.11" and case.startswith("fp8-")
                assert [each for each in problems if not (is_lacking and "per-tensor scaling" in each.message)] == []
    finally:
        for path in folder.glob("*.py"):
            sys.modules.pop(path.stem, None)
