import numpy as np
import pytest

from parity.engines.follow import free_run
from parity.reference.capture import oracle_of
from parity.reference.hf.decoding import needs_parts, prefills_in_parts
from parity.reference.model import Reference
from parity.reference.noise import errors_along
from parity.store.records.golden import Expected
from parity.store.records.row import Row
from parity.store.workspace.pins import make_pin
from parity.store.workspace.root import Workspace
from testkit.architectures import save_architecture

TEXT = np.random.default_rng(0).integers(3, 500, 1100).tolist()


@pytest.fixture
def reference_of(empty, tmp_path):
    def reference_of(name, **changes):
        workspace, folder = Workspace(empty.root), save_architecture(tmp_path / "model", name, **changes)
        return Reference(workspace, make_pin(workspace, str(folder), None, False))

    return reference_of


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_prompts_that_begin_alike_share_a_prefill_and_give_what_they_give_alone(reference_of, name):
    texts = [TEXT[:520], TEXT[:600], TEXT[:1030], TEXT[1:530]]
    prompts, fed = [Expected("case", ids, 3, [], batch=str(len(ids))) for ids in texts], []
    with reference_of(name) as reference:
        alone = free_run(reference, prompts, range(4))
        assert reference.prefills_in_parts
        reference.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
        with reference.sharing_prefixes(prompts):
            shared = free_run(reference, prompts, range(4))
        assert sum(fed) == sum(map(len, texts)) + 4 * 2 - 2 * 512
        for index, output in alone.outputs.items():
            assert shared.outputs[index].ids == output.ids
            np.testing.assert_allclose(shared.outputs[index].top_logprobs, output.top_logprobs, atol=1e-4)

        oracle = oracle_of(reference, Row(), {}, prompts, alone, reference.identity())
        fed.clear()
        assert np.abs(errors_along(reference.model, oracle, range(4), in_parts=True)).max() < 1e-4
        assert sum(fed) < 1030 + 529 + 20


def test_a_model_that_forgets_its_state_between_parts_is_not_prefilled_in_parts(reference_of):
    with reference_of("qwen3.5") as reference:
        assert prefills_in_parts(reference.model)
        block = reference.model.model.layers[0].linear_attn

        def without_cache(_, given, named):
            return given, named | {name: None for name in ("cache", "cache_params") if name in named}

        block.register_forward_pre_hook(without_cache, with_kwargs=True)
        assert not prefills_in_parts(reference.model)


def test_eager_attention_takes_a_very_long_prompt_in_parts_unless_rope_depends_on_the_length(reference_of):
    with reference_of("mistral") as reference:
        assert not needs_parts(reference.model, 5000)
        with reference.computing_in("float32", "eager") as model:
            assert needs_parts(model, 5000) and not needs_parts(model, 2060)
    with reference_of("phi3") as reference, reference.computing_in("float32", "eager") as model:
        assert not needs_parts(model, 5000) and not prefills_in_parts(model)
