"""Quantized folders as users meet them: as a target's `quantized`, and as a row's pin."""

import sys

import pytest
import torch

from testkit.project import CHECKOUT, Project
from tests.support import quantized
from tests.support.quantized import LAYER, ORIGINAL, drop_scale, editing, fixture

DOWN = f"{LAYER}.mlp.down_proj"
ONE_OF_EACH = [
    *("transformers-fp8-blocks", "modelopt-fp8", "llm-compressor-nvfp4", "llm-compressor-int8-smoothquant"),
    *("autoawq-int4", "gptqmodel-int4-act-order"),
]


def add(project, model, expect=0):
    prompts = project.write("prompts.txt", "The capital of France is\nOne, two,\n3 x 4 =\nOnce upon\n")
    return project.parity("add", "tiny", "--model", model, "--prompts", prompts, "--tokens", 8, expect=expect)


def run(project, folder, expect, name="quantized"):
    project.set_target("tiny", name, engine="transformers", dtype="bfloat16", quantized=str(folder))
    return project.parity("run", "tiny", "--target", name, "--json", expect=expect).result


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    add(project := Project.new(tmp_path_factory.mktemp("template") / "project"), ORIGINAL)
    return project


@pytest.mark.parametrize("checkpoint", ONE_OF_EACH, indirect=True)
def test_a_right_checkpoint_passes_and_a_dropped_scale_fails(template, checkpoint, tmp_path):
    project = template.copy(tmp_path / "project")
    assert run(project, checkpoint, 0)["quality"]["kl"] > 0
    drop_scale(checkpoint, DOWN)
    assert DOWN in run(project, checkpoint, 1, "dropped")["problems"][0]["message"]


def test_an_engine_that_reads_the_checkpoint_itself_passes(template, tmp_path):
    project, folder = template.copy(tmp_path / "project"), fixture("llm-compressor-int4-gptq", tmp_path / "model")
    command = [sys.executable, str(CHECKOUT / "examples/engine.py"), "{weights}"]
    project.set_target("tiny", "own", engine="command", command=command, quantized=str(folder))
    project.parity("run", "tiny", "--target", "own", expect=0)


def test_mxfp4_passes_and_a_dropped_scale_fails(empty, gpt_oss, tmp_path):
    add(empty, gpt_oss)
    folder = quantized.gpt_oss_mxfp4(gpt_oss, tmp_path / "model")
    assert run(empty, folder, 0)["quality"]["method"] == "MXFP4"
    drop_scale(folder, f"{LAYER}.mlp.experts.down_proj")
    run(empty, folder, 1, "dropped")


def test_a_quantized_pin_has_the_golden_of_its_dequantized_weights(empty, tmp_path):
    quantized.problems(folder := fixture("modelopt-fp8", tmp_path / "model"))  # leaves a plain copy beside it
    add(empty, folder)
    add(plain := Project.new(tmp_path / "plain"), tmp_path / "model-plain")
    assert empty.oracle_ids("tiny") == plain.oracle_ids("tiny")
    empty.parity("run", "tiny", expect=0)
    assert run(empty, folder, 0)["quality"]["kl"] > 0  # its activations are rounded, and the pin's are not


def test_biases_of_zeros_that_the_model_lacks_are_harmless(empty, tmp_path):
    with editing(folder := fixture("auto-round-int4", tmp_path / "model")) as (tensors, _):
        tensors[f"{DOWN}.bias"] = torch.zeros(64)
    assert quantized.problems(folder) == []
    add(empty, folder)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda tensors, config: config["quantization_config"].update(quant_method="hqq"), "'hqq'"),
        (lambda tensors, config: tensors.pop(f"{DOWN}.weight_scale"), f"{DOWN}.weight_scale"),
        (lambda tensors, config: tensors.update({f"{DOWN}.pre_quant_scale": torch.ones(96)}), "pre_quant_scale"),
    ],
)
def test_a_pin_that_would_be_misread_is_refused_by_name(empty, damage, named, tmp_path):
    with editing(folder := fixture("modelopt-fp8", tmp_path / "model")) as contents:
        damage(*contents)
    assert named in add(empty, folder, expect=2).err and not empty.files("goldens/tiny")
