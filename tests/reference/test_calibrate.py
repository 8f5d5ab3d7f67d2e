"""What capture measures of the reference, on real architectures."""

import dataclasses
import re

import numpy as np
import pytest
from msgspec.structs import replace

from parity.errors import BadInput
from parity.judge.verdict import judge
from parity.reference import faults
from parity.reference import noise as calibration
from parity.reference.architecture import blocks
from parity.reference.model import Reference
from parity.reference.replay import Replay, sequence_of
from parity.run.measure import LoadedTarget
from parity.store.records.row import Target
from parity.store.records.trace import Output, Trace
from parity.store.workspace.oracles import pack, unpack
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_job
from testkit.models import ARCHITECTURES, save_tiny
from tests.support.quantized import editing
from tests.support.team import ROW


def subject_of(project, row=ROW):
    workspace = Workspace(project.root)
    return LoadedTarget.load(read_job(workspace, row, "cpu"))


def add(project, model, *flags, expect=0):
    prompts = project.write("prompts.txt", "The capital of France is\nOne, two,\nA longer line of quite plain words\n")
    return project.parity("add", ROW, "--model", model, "--prompts", prompts, "--tokens", 12, *flags, expect=expect)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_gets_noise_and_fingerprints_and_passes_its_own_gate(empty, tmp_path, architecture):
    assert "warning: calibration" not in add(empty, save_tiny(tmp_path / "model", architecture)).err
    oracle = subject_of(empty).oracle
    noise = oracle.golden.noise
    assert noise["float32"] < 1e-4 < noise["float16"] < noise["bfloat16"] / 3
    wanted = {"attention-scale", "norm-epsilon", "int8-weights", "layers.0.attention", "layers.1.mlp"}
    assert wanted <= set(oracle.fingerprints.names)
    assert ("rope-theta" in oracle.fingerprints.names) == (architecture != "gpt2")
    for dtype in ("bfloat16", "float16"):
        empty.set_target(ROW, "narrow", engine="transformers", dtype=dtype, batch_size=2)
        done = empty.parity("run", ROW, "--target", "narrow", "--verbose", expect=0)
        assert "calibrated gate" in done.out and "limits used" in done.out


def test_the_long_case_shows_a_wrong_constant_that_is_below_the_noise(empty, tmp_path):
    model = save_tiny(tmp_path / "model", max_position_embeddings=4096, end_ids=[])
    empty.parity("add", ROW, "--model", model, "--case", "short", "--case", "long", expect=0)
    oracle, target = subject_of(empty).oracle, Target("command", "cpu", "bfloat16")
    span, stored = oracle.spans[-1], oracle.fingerprints
    assert span.stop - span.start == 32
    slope = stored.slopes[stored.names.index("rope-theta"), np.isin(stored.positions, range(span.start, span.stop))]
    below_the_noise = slope * 0.8 * oracle.noise["bfloat16"][0, span].astype(float).std() / slope.std()
    for error, expected in ((0, set()), (below_the_noise, {"fingerprint"})):
        logprobs = oracle.top_logprobs[span] + error
        order = np.argsort(-logprobs, axis=1)
        ids, logprobs = (np.take_along_axis(each, order, 1) for each in (oracle.top_ids[span], logprobs))
        last = len(oracle.spans) - 1
        judgement = judge(oracle, target, Trace([last], {last: Output(ids[:, 0].tolist(), ids, logprobs)}))
        assert {problem.code for problem in judgement.problems} == expected


def test_a_change_that_starts_at_its_layer_equals_a_whole_pass_and_is_undone(project):
    subject = subject_of(project)
    with Reference(subject.job.workspace, subject.job.row.model) as reference:
        oracle, model = subject.oracle, reference.model
        replay = Replay(model, oracle.top_ids, [sequence_of(oracle, index) for index in range(3)])
        change = faults.block_scale(blocks(model)[-1], 1.5)
        effect = replay.effect(change)
        assert change.first_layer == 1 and np.abs(effect).max() > 0.1
        np.testing.assert_allclose(replay.effect(faults.ModelChange(change.edits)), effect, atol=1e-5)
        for other in (faults.rope_theta(model, 2), faults.rounded_tables(model, lambda weight: 2 * weight)):
            assert np.abs(replay.effect(other)).max() > 0.1
        np.testing.assert_allclose(replay.logprobs(), oracle.top_logprobs, atol=1e-4)


def test_a_reference_that_overflows_in_float16_gets_the_noise_that_it_would_have_with_more_range(empty, tmp_path):
    """A power of two moves no rounding, and the last norm takes it out again. So both models have one noise."""
    levels = []
    for name, factor in (("small", 1), ("large", 2**8)):
        folder = save_tiny(tmp_path / name, rms_norm_eps=1e-12)
        with editing(folder) as (tensors, _):
            for key in [key for key in tensors if re.search("embed_tokens|o_proj|v_proj|down_proj|up_proj", key)]:
                tensors[key] *= factor**2 / 4 if "embed" in key else factor / 2
        done = empty.parity("add", name, "--model", folder, "--case", "short", expect=0)
        assert ("the reference overflows in float16" in done.err) == (factor > 1)
        levels.append(subject_of(empty, name).oracle.golden.noise["float16"])
    assert 0.7 < levels[1] / levels[0] < 1.3
    empty.set_target("large", "narrow", engine="transformers", dtype="float16")
    empty.parity("run", "large", "--target", "narrow", expect=1)


def test_an_eager_run_that_overflows_in_part_widens_no_limit(empty, tiny_model, monkeypatch):
    errors_along = calibration.errors_along

    def overflowing(model, *arguments, **named):
        errors = errors_along(model, *arguments, **named)
        if str(model.dtype) == "torch.bfloat16" and model.config._attn_implementation == "eager":
            errors[0], errors[1:] = np.nan, 100
        return errors

    monkeypatch.setattr(calibration, "errors_along", overflowing)
    assert "eager attention overflows in bfloat16" in add(empty, tiny_model).err
    assert subject_of(empty).oracle.golden.noise["bfloat16"] < 1


def test_a_model_that_cannot_be_calibrated_gets_its_oracle_only_if_the_user_accepts_that(
    empty, tiny_model, monkeypatch
):
    monkeypatch.setattr(calibration, "errors_along", lambda *_, **__: 1 / 0)
    assert "noise in bfloat16: ZeroDivisionError" in add(empty, tiny_model, expect=3).err
    assert not list(empty.root.glob("goldens/*/*")) and not list(empty.root.glob("models/*.toml"))
    assert "noise in bfloat16: ZeroDivisionError" in add(empty, tiny_model, "--accept-incomplete").err
    assert subject_of(empty).oracle.golden.lacks == [f"noise in {each}" for each in ("float32", "bfloat16", "float16")]
    empty.parity("run", ROW, "--target", "cpu", expect=0)
    assert "limits = {" in empty.parity("run", ROW, "--target", "cpu-bf16", expect=3).out


def test_fingerprints_survive_storage_and_arrays_that_do_not_fit_are_refused(project):
    oracle = subject_of(project).oracle
    again = unpack(*pack(oracle), "oracle.json")
    np.testing.assert_allclose(again.fingerprints.slopes, oracle.fingerprints.slopes, rtol=1e-5, atol=1e-9)
    assert replace(again.golden, floats=None) == replace(oracle.golden, floats=None)
    cut = dataclasses.replace(oracle, noise={"bfloat16": oracle.noise["bfloat16"][:, :-1]})
    with pytest.raises(BadInput, match="do not fit together"):
        unpack(*pack(cut), "oracle.json")
