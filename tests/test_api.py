import pytest

import parity


@pytest.fixture
def model(tiny_model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(tiny_model)


def decoder(model):
    import torch

    def decode(ids, max_new_tokens):
        return model.generate(torch.tensor([ids]), max_new_tokens=max_new_tokens, do_sample=False)[0, len(ids) :]

    return decode


def test_a_model_object_is_checked_with_its_hooks(project, model):
    checked = parity.check("tiny", model.train(), workspace=project.root)
    assert checked and "weights unverified" in checked.receipt.labels and model.training

    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: -output)
    checked = parity.check("tiny", model, workspace=project.root)

    assert not checked and checked.verdict == "fail"
    assert f"position {checked.prompts[0].first.position}" in repr(checked)
    assert project.receipt(checked.id)["verdict"] == "fail"
    assert project.status("tiny") == "not-run" and project.git("status", "--porcelain") == ""


def test_a_16_bit_model_gets_the_calibrated_gate(project, tiny_model):
    from transformers import AutoModelForCausalLM

    checked = parity.check(
        "tiny", AutoModelForCausalLM.from_pretrained(tiny_model, dtype="bfloat16"), workspace=project.root
    )
    assert checked and checked.receipt.judgement.gate == "calibrated"


def test_a_decode_function_is_checked(project, model, monkeypatch):
    monkeypatch.chdir(project.root)
    decode = decoder(model)
    assert "IDs only" in (checked := parity.check("tiny", decode=decode)).receipt.labels and checked
    assert not parity.check("tiny", decode=lambda ids, count: decode([1, *ids], count))


def test_a_borrowed_target_lends_its_gate(project, model):
    project.set_target("tiny", "cpu", limits={"drift": 1e-12})
    model.set_attn_implementation("eager")
    assert parity.check("tiny", model, workspace=project.root)
    assert not parity.check("tiny", model, target="cpu", workspace=project.root)


@pytest.mark.parametrize(
    ("decode", "code"),
    [
        (lambda ids, count: 1 / 0, "crash"),
        (lambda ids, count: "text", "malformed"),
        (lambda ids, count: object(), "malformed"),
        (lambda ids, count: [], "short-output"),
        (lambda ids, count: ids + [1] * count, "long-output"),
        (lambda ids, count: {"ids": [1] * count, "logprobs": [[(1, float("nan"))]] * count}, "non-finite"),
    ],
)
def test_a_function_that_misbehaves_fails(project, decode, code):
    checked = parity.check("tiny", decode=decode, workspace=project.root)
    assert code in {problem.code for problem in checked.receipt.judgement.problems}


@pytest.mark.parametrize(("row", "model", "cause"), [("tinny", len, "no transformers model"), ("tiny", None, "either")])
def test_bad_arguments_are_named(project, row, model, cause):
    with pytest.raises(parity.BadInput, match=cause):
        parity.check(row, model, workspace=project.root)
