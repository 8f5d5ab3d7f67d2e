import pytest

from parity.engines.follow import free_run
from parity.reference.cases.built_in import BOUNDARIES, built_in
from parity.reference.model import Reference
from parity.store.workspace.pins import make_pin
from parity.store.workspace.root import Workspace
from parity.store.workspace.suites import with_tokens
from testkit.models import END, save_tiny

TEMPLATE = "{% for each in messages %}<{{ each.role }}>{{ each.content }}{% endfor %}<assistant>"


@pytest.fixture
def cases_for(empty, tmp_path):
    """The built-in cases for a tiny model, as the IDs and outputs that a capture would find."""

    def cases_for(context, *, template=None, tokenizer=True, end_ids=END):
        folder = save_tiny(tmp_path / "model", end_ids=end_ids, max_position_embeddings=context)
        if template:
            (folder / "chat_template.jinja").write_text(template)
        for path in () if tokenizer else folder.glob("tokenizer*"):
            path.unlink()
        workspace, found = Workspace(empty.root), {}
        with Reference(workspace, make_pin(workspace, str(folder), None, False)) as reference:
            for case, (tokens, prompts) in built_in(reference, 16).items():
                encoded = [reference.encode(case, prompt, case) for prompt in with_tokens(prompts, tokens)]
                outputs = free_run(reference, encoded, range(len(encoded))).outputs
                found[case] = [(prompt, outputs[index].ids) for index, prompt in enumerate(encoded)]
        return found

    return cases_for


def test_each_case_holds_what_it_is_for(cases_for):
    cases = cases_for(4096, template=TEMPLATE)
    texts = [prompt.text for prompt, _ in cases["short"]]
    assert any(text.endswith("<assistant>") for text in texts) and any("东京" in text for text in texts)
    decoded = [
        range(len(prompt.prompt_ids), len(prompt.prompt_ids) + prompt.tokens) for prompt, _ in cases["kv-boundary"]
    ]
    assert all(any(length - 1 in each and length + 1 in each for each in decoded) for length in BOUNDARIES)
    assert BOUNDARIES == (16, 32, 64, 128, 256) and len(cases["long"][0][0].prompt_ids) > 2048

    isolation = [prompt for prompt, _ in cases["isolation"]]
    same = [prompt.batch for prompt in isolation if prompt.prompt_ids == isolation[0].prompt_ids]
    assert same == ["alone", "uneven", "after", "shared-prefix-2"]
    assert len({len(prompt.prompt_ids) for prompt in isolation if prompt.batch == "uneven"}) == 3
    assert len({tuple(prompt.prompt_ids[:32]) for prompt in isolation if "shared" in prompt.batch}) == 1
    assert all((len(prompt.prompt_ids) + step) % 16 for prompt in isolation for step in range(prompt.tokens))


def test_several_end_tokens_each_get_a_prompt_that_reaches_them(cases_for):
    endings = cases_for(160, end_ids=list(range(0, 257, 5)))["short"][15:]
    assert len(endings) > 1 and all(len(ids) < 16 for _, ids in endings)
    assert len({ids[-1] for _, ids in endings}) == len(endings)


@pytest.mark.parametrize(
    ("context", "names"),
    [(48, ["short", "kv-boundary"]), (2048, ["short", "kv-boundary", "isolation", "prefix-cache", "prefill-chunks"])],
)
def test_cases_are_fitted_to_the_context(cases_for, context, names):
    assert list(cases_for(context)) == names


def test_a_chat_template_that_refuses_the_prompts_does_not_stop_the_others(cases_for):
    assert len(cases_for(128, template="{{ raise_exception('needs a system message') }}")["short"]) >= 14


def test_a_model_without_a_tokenizer_gets_every_case_as_ids(cases_for):
    cases = cases_for(4096, tokenizer=False)
    assert list(cases) == ["short", "kv-boundary", "long", "isolation", "prefix-cache", "prefill-chunks", "long-batch"]
    assert all(prompt.text is None for prompts in cases.values() for prompt, _ in prompts)
