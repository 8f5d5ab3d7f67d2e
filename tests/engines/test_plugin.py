"""The plug-in in examples/, and the settings that an engine declares for itself."""

import subprocess
import sys
import tomllib

import pytest
from msgspec import structs

import parity.engines
from parity.engines.registry import engine_class
from parity.store.records.codec import digest, plain
from parity.store.records.target_table import FORMAT_1_ENGINES, Format1Target, make_target
from testkit.project import CHECKOUT
from tests.support.engines import problems, run

PACKAGE = CHECKOUT / "examples/plugin"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Register the entry points of the example's own pyproject.toml, as pip would."""
    points = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]["entry-points"]["parity.engines"]
    (info := tmp_path / "site" / "example-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[parity.engines]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()))
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.syspath_prepend(PACKAGE)


def test_the_example_passes_and_is_given_its_own_setting(project, installed):
    assert run(project, expect=0, engine="example", prefill_chunk=3)["verdict"] == "pass"
    assert "split" in problems(run(project, expect=1, prefill_chunk=0))["crash"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"prefil_chunk": 3}, "[targets.mine]: unknown key 'prefil_chunk'. Did you mean 'prefill_chunk'?"),
        ({"batch_sise": 3}, "Did you mean 'batch_size'?"),
        ({"prefill_chunk": "3"}, "[targets.mine]: prefill_chunk: expected 'int', got 'str'."),
        ({"attention": "eager"}, "the example engine has no setting 'attention'"),
    ],
)
def test_a_wrong_setting_of_a_plug_in_is_named(project, installed, keys, words):
    assert words in run(project, expect=2, engine="example", **keys)["reason"]


def test_an_engines_own_keys_count_in_the_digest_and_format_1_defaults_do_not():
    common = {"engine": "example", "backend": "cpu", "dtype": "float32"}
    assert plain(make_target(**common, **{"program": 1, "a-b": [2]})) == common | {"program": 1, "a-b": [2]}
    assert make_target(**common, program=1).program is None
    assert digest(make_target(**common, graph=True, tokenize=True, ignore_eos=False)) == digest(common)


@pytest.mark.parametrize("engine", FORMAT_1_ENGINES)
def test_a_row_is_read_with_the_types_that_its_engine_declares(engine):
    read = {field.name: field.type for field in structs.fields(Format1Target)}
    declared = {field.name: field.type for field in structs.fields(engine_class(engine).settings_type)}
    assert declared and declared.items() <= read.items()


def test_every_public_name_resolves_and_none_is_imported_before_it_is_used():
    assert all(getattr(parity.engines, name).__name__ == name for name in parity.engines.__all__)
    code = "import sys, parity.engines; sys.exit(bool({'numpy', 'httpx', 'msgspec'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT).returncode == 0


def test_loading_leaves_the_logging_of_transformers_as_it_was(project):
    from transformers.utils import logging

    logging.set_verbosity_warning()
    logging.enable_progress_bar()
    run(project, expect=0, engine="transformers")
    assert (logging.get_verbosity(), logging.is_progress_bar_enabled()) == (logging.WARNING, True)


def test_the_example_as_a_built_in_engine_is_verified_and_goes_stale_when_edited(project, tmp_path, monkeypatch):
    from parity.engines.built_in import BUILT_IN

    module = tmp_path / "built_in_example.py"
    module.write_text((CHECKOUT / "examples/plugin/example_engine.py").read_text())
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(BUILT_IN, "mine", "built_in_example:ExampleEngine")
    assert run(project, expect=0, engine="mine")["weights"] == "verified"
    assert project.status("tiny", "mine") == "passing" and str(module) in project.parity("doctor").out
    module.write_text("raise SystemExit")
    assert project.status("tiny", "mine") == "stale"


def test_doctor_names_a_plug_in_that_a_built_in_engine_hides(project, installed, monkeypatch):
    from parity.engines.built_in import BUILT_IN

    assert "is ignored" not in project.parity("doctor").out
    monkeypatch.setitem(BUILT_IN, "example", BUILT_IN["file"])
    assert "example (example_engine:ExampleEngine) is ignored" in project.parity("doctor").out
