"""`parity check` of programs and dumps: its verdicts, its cache, its page, and `--save`."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tomlkit

from parity.run.check.entry import kl_divergence
from parity.store.records.golden import Expected, Golden
from parity.store.records.oracle import Oracle
from parity.store.records.trace import Output
from testkit import faulty_engine
from testkit.models import save_tiny
from testkit.project import CHECKOUT

REPORTING_ENGINE = """
import json, sys
from testkit.faulty_engine import Model
model = Model(sys.argv[1])
for line in sys.stdin:
    outputs = model.generate(**json.loads(line))
    if "--ids" in sys.argv:
        outputs = [{"ids": output["ids"]} for output in outputs]
    print(json.dumps({"outputs": outputs, "runtime": json.loads(sys.argv[2])}), flush=True)
"""


def own_program(user, monkeypatch, runtime, flags=""):
    """Return a --command that names a script by its path from the user's folder."""
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    user.write("engine.py", REPORTING_ENGINE)
    return "--command", f"{sys.executable} engine.py {user.model} '{json.dumps(runtime)}' {flags}"


def write_dump(user, name="ids.json"):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(user.model / "tokenizer.json"))
    prompts = [
        {"ids": tokenizer.encode(line).ids, "max_new_tokens": 16} for line in user.prompts.read_text().splitlines()
    ]
    rows = [output["ids"] for output in faulty_engine.Model(user.model).generate(prompts, 1, [256])]
    user.write(name, json.dumps(rows))
    return rows


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_correct_program_passes_and_nothing_is_written(user, dtype):
    result = user.result(*user.command(dtype=dtype), expect=0)
    assert (result["verdict"], result["causes"], result["dtype"]) == ("pass", [], dtype)
    assert result["would_catch"] and result["quality"]["top1"] > 0.8
    assert 0 <= result["quality"]["kl"] < (1e-6 if dtype == "float32" else 0.01)
    assert list(user.root.iterdir()) == []


def test_the_json_has_every_key_of_a_run(user, project):
    ran = project.parity("run", "tiny", "--backend", "cpu", "--json", expect=0).json
    printed = user.check(*user.command(), "--json", expect=0).json
    assert printed.keys() >= ran.keys() and printed["results"][0].keys() >= ran["results"][0].keys()


def test_a_fault_fails_and_is_explained_at_once(user):
    result = user.result(*user.command("head-mapping"), expect=1)
    assert (result["verdict"], result["causes"][0]["cause"], result["finding"]) == ("fail", "head-mapping", None)
    assert result["quality"]["kl"] > 0.1 and result["quality"]["top1"] < 0.8
    assert list(user.root.iterdir()) == []


def test_less_precision_than_was_claimed_is_named(user):
    done = user.check(*user.command(dtype="bfloat16")[:2], "--dtype", "fp32", expect=1)
    assert "1. precision: the engine computes in bfloat16" in done.out and "parity explain" not in done.text


def test_a_check_that_could_not_have_failed_is_no_pass(user):
    """Every token is as likely as any other to this model, so rounding explains any one token."""
    from safetensors.numpy import load_file, save_file

    user.model = shutil.copytree(user.model, user.root.parent / "flat")
    tensors = load_file(path := user.model / "model.safetensors")
    tensors["lm_head.weight"] = 3 + tensors["lm_head.weight"] / 1e4
    save_file(tensors, path, {"format": "pt"})
    user.prompts.write_text("One prompt\n")
    user.write("ids.json", json.dumps([write_dump(user)[0][:1]]))
    result = user.result("--dump", "ids.json", "--dtype", "bfloat16", "--tokens", 1, expect=3)
    assert result["verdict"] == "not-run" and result["inconclusive"]


def test_a_second_check_imports_no_torch(user):
    user.check(*user.command(), expect=0)
    code = "import sys, parity.cli as c; sys.exit(c.execute(sys.argv[1:]) or 9 * ('torch' in sys.modules))"
    argv = [sys.executable, "-c", code, "-C", user.root, *user.arguments(*user.command())]
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, cwd=CHECKOUT)
    assert done.returncode == 0 and "PASS" in done.stdout, done.stderr


def test_the_cache_follows_the_content_of_the_weights_and_the_prompts(user):
    user.check(*user.command(), expect=0)
    original, user.model = user.model, shutil.copytree(user.model, user.root.parent / "copy")
    assert "capturing" not in user.check(*user.command(), expect=0).err
    user.prompts.write_text("Another prompt\n")
    assert "capturing" in user.check(*user.command(), expect=0).err
    save_tiny(user.model, seed=1)
    assert "capturing" in user.check(*user.command(), expect=0).err
    assert user.result(*user.command(model=original), expect=1)["verdict"] == "fail"


def test_the_built_in_prompts_are_the_default(user):
    arguments = ("check", "--model", user.model, "--tokens", 4, *user.command(), "--json")
    assert len(user.parity(*arguments, expect=0).result["prompts"]) == 16
    assert len(user.parity(*arguments, "--prompt-count", 20, expect=0).result["prompts"]) == 20


def test_a_program_starts_in_the_users_folder_and_shows_its_dtype_and_device(user, monkeypatch):
    result = user.result(*own_program(user, monkeypatch, {"dtype": "torch.float32", "device": "cuda:0"}), expect=0)
    assert (result["dtype"], result["platform"]) == ("float32", "cuda")
    command = own_program(user, monkeypatch, {"dtype": "float32", "device": "cpu"})
    assert user.result(*command, "--backend", "cuda", expect=1)["problems"][0]["code"] == "wrong-device"
    assert "Pass --dtype" in user.refusal(*own_program(user, monkeypatch, {}), expect=2)


def test_missing_logprobs_pass_only_when_that_was_asked_for(user, monkeypatch):
    command = own_program(user, monkeypatch, {"dtype": "float32"}, "--ids")
    assert "--no-logprobs" in user.check(*command, expect=1).out
    result = user.result(*command, "--no-logprobs", expect=0)
    assert result["quality"] == {"kl": None, "top1": 1.0} and "IDs only" in result["labels"]


def test_a_dump_passes_until_one_id_changes(user):
    rows = write_dump(user)
    user.check("--dump", "ids.json", "--dtype", "float32", expect=0)
    rows[2][5] ^= 1
    user.write("ids.json", json.dumps(rows))
    result = user.result("--dump", "ids.json", "--dtype", "float32", expect=1)
    assert [prompt["first_divergence"] for prompt in result["prompts"]] == [None, None, 5, None] and result["causes"]


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ([], 2, "exactly one of --url"),
        (["--command", "a", "--url", "b"], 2, "exactly one of --url"),
        (["--command", "a", "--engine", "vllm"], 2, "--engine describes a server"),
        (["--command", " "], 2, "--command is empty"),
        (["--command", "a 'b"], 2, "no closing quotation"),
        (["--command", "./absent", "--dtype", "float32"], 3, "cannot start './absent'"),
        (["--command", "false"], 3, "failed when it was asked for one token"),
        (["--command", "a", "--dtype", "q4_k_m"], 2, "pass --quantized"),
        (["--command", "a", "--prompt-count", "3"], 2, "cannot go with --prompts"),
        (["--dump", "absent.json"], 2, "cannot read absent.json"),
        (["--dump", "two.json"], 2, "has 2 outputs, and"),
        (["--dump", "four.json"], 2, "a dump does not show the engine's dtype"),
        (["--dump", "four.json", "--html", "four.json"], 2, "would overwrite"),
        (["--command", "a", "--html", "."], 2, "not a plain file"),
        (["--command", "a", "--save", "../up"], 2, "cannot name a row"),
    ],
)
def test_a_mistake_is_refused_before_the_reference_runs(user, monkeypatch, options, status, words):
    monkeypatch.setattr("parity.run.check.entry.builder_for", None)
    user.write("two.json", "[[1], [2]]")
    user.write("four.json", "[[1], [2], [3], [4]]")
    assert words in user.refusal(*options, expect=status)


def test_the_page_shows_the_verdict_and_the_cause_as_text(user):
    user.prompts.write_text("<script>alert(1)</script>\n")
    user.check(*user.command("head-mapping"), "--html", "out/page.html", expect=1)
    page = user.read("out/page.html")
    assert "<b>FAIL</b>" in page and "head-mapping" in page and "&lt;script&gt;" in page and "<script" not in page
    user.check(*user.command(), "--html", "out/page.html", expect=0)
    assert "<b>PASS</b>" in (page := user.read("out/page.html")) and "would have caught" in page


def test_save_makes_a_row_with_a_full_golden_that_runs(user):
    rows = write_dump(user, "out/ids.json")
    done = user.check("--dump", user.root / "out/ids.json", "--dtype", "float32", "--save", "mine", expect=0)
    assert done.out.endswith("next: parity run mine --target file\n")
    assert tomlkit.parse(user.read("models/mine.toml"))["targets"]["file"]["path"] == "out/ids.json"
    assert user.oracle("mine")["noise"].keys() == {"float32", "bfloat16", "float16"} and user.oracle_ids("mine") == rows
    user.parity("run", "mine", "--target", "file", expect=0)
    user.parity("run", "mine", "--backend", "cpu", expect=0)
    before = user.files("models", "goldens", "specs")
    assert "already exists" in user.refusal(*user.command(), "--save", "mine", expect=2)
    assert user.files("models", "goldens", "specs") == before


def test_a_failure_is_saved_as_a_failure(user):
    printed = user.check(*user.command("head-mapping"), "--save", "mine", "--json", expect=1).json
    assert printed["saved"] == str(user.root / "models/mine.toml")
    user.parity("run", "mine", "--target", "command", expect=1)


def test_a_check_inside_a_workspace_neither_reads_nor_changes_it(user, project):
    project.write("models/broken.toml", "not TOML")
    user.root, before = project.root, project.files(".")
    user.check(*user.command(), expect=0)
    user.check(*user.command("head-mapping"), expect=1)
    assert project.files(".") == before


def test_the_python_function_keeps_its_name():
    import parity.cli.check
    import parity.run.check.entry

    assert parity.check is parity.api.check


def test_kl_divergence_is_that_of_the_two_distributions():
    golden = Golden(1, "oracle", "captured", "0" * 64, "0" * 64, {}, [Expected("a", [1], 1, [(5, None)])])
    oracle = Oracle(golden, np.array([[5, 6]]), np.log([[0.6, 0.3]]))
    output = Output.of([5], [[(5, np.log(0.5)), (6, np.log(0.25))]], 2)
    expected = 0.6 * np.log(0.6 / 0.5) + 0.3 * np.log(0.3 / 0.25) + 0.1 * np.log(0.1 / 0.25)
    assert kl_divergence(oracle, {0: output}) == pytest.approx(expected, rel=1e-5)
    unrelated = Output.of([7], [[(7, np.log(0.9)), (8, np.log(0.01))]], 2)
    assert kl_divergence(oracle, {0: unrelated}) > 2
