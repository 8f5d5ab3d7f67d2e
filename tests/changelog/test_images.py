import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parity.changelog.check import ChangelogCheck
from parity.changelog.claims import ClaimFinder
from parity.changelog.configs import read_masters
from parity.changelog.document import Document
from parity.changelog.images import Image, compare
from parity.changelog.links import PullRequest

DIGEST = "ab12" * 16
CONFIGS = f"""
a: {{image: "lmsysorg/sglang:v0.7.10-cu140"}}
b: {{image: "vllm/vllm-openai:v0.31.0@sha256:{DIGEST}"}}
c: {{image: "nvcr.io#nvidia/tensorrt-llm/release:2.1.0rc4", env: ["PREFILL_IMAGE=vllm/vllm-openai:v0.29.0"]}}
d: {{image: "vllm/vllm-openai:nightly-0a1b2c3d4e5f"}}
e: {{image: "lmsysorg/sglang@sha256:{DIGEST}"}}
f: {{image: /images/engine.sqsh}}
g: {{model: none}}
h: {{image: "lmsysorg/sglang:nightly-dev-20270101-0a1b2c3d"}}
i: {{image: "acme/engine:owl0.3"}}
j: {{image: v0.7.10-cu140}}
"""
CATALOG = read_masters([Document(CONFIGS.encode(), "configs")])
RIGHT, WRONG = "lmsysorg/sglang:v0.7.10-cu140", "lmsysorg/sglang:v0.6.2-cu140"


def problems(text, keys="a"):
    lines = "".join(f"\n    - >\n      {line}" for line in text.split("\n"))
    entry = f"- config-keys: [{keys}]\n  description:{lines}\n  pr-link: https://github.com/a/b/pull/1"
    return ChangelogCheck(Document(entry.encode(), "log"), CATALOG, None, PullRequest()).problems()


def codes(text, keys="a"):
    return [problem.code for problem in problems(text, keys)]


@pytest.mark.parametrize(
    "phrase",
    [
        "Image: {}", "image:{}", "Container : `{}`.", "Use {} for all", "Add a sweep on {}; tune it", "**{}**",
        "Run docker://{}", "Pin docker.io/{}", "Bump the image from {old} to '{}'", "Move to {} (from {old})",
        "{old} -> {}", "{old}→{}", "Switch {old} to {}", "Use {} instead of {old}", "Replace {old} with {}",
        "Use {} (was {old})", "{old} is replaced by {}", "Use {}, not {old}", "From {old} (30d old) to {}",
        "From x: {old} / y: {old} to {}", "From {old}, {old} and {old} to {}", "Take flags from the guide, image {}",
        "Use {}; the older {old} needs a patch", "{old} is not published. Use {}", "Use {}, built on {old}",
        "将镜像从 {old} 升级到 {}。", "镜像更新为{}（原{old}）", "Bump ROUTER_IMAGE to {old}; serve with {}",
        "Use {old} for the client. Workers run {}", "Client image: {old}, server image: {}",
        "Old image: {old}; new image: {}", "Before: {old}. After: {}", "Drop {old} in favour of {}", "{old} > {}",
        "Image: {old} ➡️ {}", "Image: {} <- {old}", "Bump {old} up to {}", "Migrate off {old} onto {}",
        "Remove the patch and run {}", "Do not use {old}; use {}", "Keep {} instead of moving to {old}",
        "Stay on {} until {old} is fixed", "Use {} over {old}", "用 {} 替换 {old}", "将 {old} 替换为 {}",
        "Unlike the old sweep: this one runs {}", "Turn the cache off and pin {}", "Bump to {} for Owl-R1 and owl-fp8",
    ],
)  # fmt: skip
def test_the_new_image_is_held_and_the_old_one_is_not(phrase):
    assert codes(phrase.format(RIGHT, old=WRONG)) == []
    assert codes(phrase.format(WRONG, old=RIGHT)) == ["image-mismatch"]


@pytest.mark.parametrize(
    "phrase",
    [
        "Update the image to {}", "Update image tag to {} for speed", "Image: {}", "Image {}.", "Use the {} image",
        "Bump SGLang image from v0.1.0 (9d old) to {}", "Container: v0.1.0 -> {}", "Image is now {}",
        "Raise images for all H200 configs from SGLang 0.1.0 to SGLang {}", "Image moves from custom-build-2 to {}",
        "Upgrade SGLang from v0.1.0-cu120 to {}", "镜像升级至 {}", "Update image from sglang:v0.1.0 to sglang:{}",
        "Move the Owl-8B SGLang sweep to {}", "Add Owl-8B via SGLang {}, TP4", "Re-sweep on the newest image ({})",
        "Add Owl-8B with the SGLang {} image",
    ],
)  # fmt: skip
def test_a_bare_tag_is_a_claim(phrase):
    assert codes(phrase.format("v0.7.10-cu140")) == []
    assert codes(phrase.format("v0.7.11-cu140")) == ["image-mismatch"]


@pytest.mark.parametrize(
    "text",
    [
        "Model: Qwen/Qwen3-8B, and model: unsloth/qwen3-gguf:v1.0",
        "See https://example.com/vllm/vllm-openai:v0.1.0 and http://localhost:8000/v1",
        "Fixed in vllm-project/vllm#123: see sgl-project/sglang#45:the cause",
        "Asserts at vllm/models/owl.py:549 and sglang/srt/layer.cu:12-40",
        "Taken at someone/fork@branch:recipes/owl/",
        "Split prefill/decode:2 at 8k/1k:tp4, 12:30, ratio 1:2",
        "Scrape sglang:num_running_reqs and vllm:e2e_seconds",
        "Move the image to lmsysorg/sglang-rocm",
        "Bump the image to Feb 27, or to the latest nightly",
        "New image, and bump aiter to v0.2.1",
        "New image for B200 and set the wheel to 1.2.3",
        "The new image raises memory use from 0.85 to 0.90",
        "Install aiter v0.2.1 in the image",
        "Bump to vllm/vllm-router:nightly-20270101",
        "Update the router image from v0.1.0 to v0.2.0",
        "Works around a bug of v0.6.0 images",
        "Upgrade transformers inside the image to 5.0.0",
        "Upgrade the image to ROCm 7.2.0",
        "Upgrade the image from CUDA 12.9.1 to 13.0.1",
        "Needs an image >= v0.5.0",
        "Needs lmsysorg/sglang:v0.5.0 or newer",
        "Needs SGLang v0.5.0+.",
        "Fixed since lmsysorg/sglang:v0.5.0",
        "Install sgl-project/sglang:main at start-up",
        "Use rocm/aiter:v0.1.2 branch",
        "Add a patch for the SGLang crash on v0.5.0-cu130",
    ],
)
def test_what_is_not_the_serving_image(text):
    assert codes(text) == []


@pytest.mark.parametrize(
    ("said", "words"),
    [
        ("vllm/vllm-rocm:v0.31.0", "the repository differs"),
        ("vllm/vllm-openai:v0.31.1", "the tag differs"),
        ("vllm/vllm-openai:v0.31.0-cu140", "the tag differs"),
        (f"vllm/vllm-openai:v0.31.0@sha256:{'0' * 64}", "the digest differs"),
        ("sha256:00000000", "the digest differs"),
        (RIGHT, "the repository and tag differ. The described image is that of a"),
    ],
)
def test_the_message_says_which_part_differs(said, words):
    (problem,) = problems(f"Image: {said}", "b")
    assert (problem.code, problem.line) == ("image-mismatch", 4)
    assert words in problem.message


@pytest.mark.parametrize(
    ("keys", "said", "code"),
    [
        ("a", f"{RIGHT}@sha256:{DIGEST}", None),
        ("b", "vllm/vllm-openai:v0.31.0", None),
        ("b", "vllm/vllm-openai@sha256:ab12ab12...", None),
        ("b", "0.31.0", None),
        ("c", "nvcr.io/nvidia/tensorrt-llm/release:2.1.0rc4", None),
        ("c", "release:v2.1.0rc4", None),
        ("c", "vllm/vllm-openai:v0.29.0", None),
        ("a, b", RIGHT, None),
        ("a", "lmsysorg/sglang:v0.7.10-{cu130,cu140}", None),
        ("a", "lmsysorg/sglang:v0.7.10", "doubtful-image"),
        ("d", "nightly-0a1b2c3", "doubtful-image"),
        ("a", "0.7.10", "doubtful-image"),
        ("h", "nightly-20270101", "doubtful-image"),
        ("h", "nightly-20270102", "image-mismatch"),
        ("h", "lmsysorg/sglang:nightly-20270101-0a1b2c3d", "image-mismatch"),
        ("i", "owl0.3", None),
        ("i", "owl0.2", "image-mismatch"),
        ("j", "v0.7.10-cu140", "doubtful-image"),
        ("e", RIGHT, "doubtful-image"),
        ("f", RIGHT, "doubtful-image"),
        ("g", RIGHT, "doubtful-image"),
        ("a", "v0.7.1", "image-mismatch"),
        ("a", "ghcr.io/lmsysorg/sglang:v0.7.10-cu140", "image-mismatch"),
        ("a", "elsewhere/engine:latest", "image-mismatch"),
        ("d", "v0.31.0", "image-mismatch"),
        ("e", "rocm/sgl-dev:v1.0", "image-mismatch"),
    ],
)
def test_spellings_and_doubts(keys, said, code):
    assert codes(f"Image: {said}", keys) == ([code] if code else [])


def test_a_mention_beside_the_right_image_only_warns():
    assert codes(f"Image: {RIGHT}\nTwo recipes keep {WRONG}") == ["doubtful-image"]
    assert codes(f"Image: {RIGHT}\nUse {WRONG}") == ["image-mismatch"]
    assert codes(f"Image: {RIGHT}\nTwo recipes keep {WRONG}", "a, b") == ["image-mismatch"]


@pytest.mark.parametrize(
    "text", ["Use acme2/store:v0.3.1 as the cache", "Bump aiter to nightly-20270101", "Switch the image to CUDA-14"]
)
def test_what_may_be_about_something_else_only_warns(text):
    assert codes(text) == ["doubtful-image"]


def test_an_engine_version_only_warns():
    assert codes("Run with vLLM v0.30.0", "b") == ["doubtful-image"]
    assert codes("Run with vLLM v0.30.0", "d") == []


WORDS = ["image", "from", "to", "(", ")", "->", ":", ".", "镜像", RIGHT, "v1.2.3", "@sha256:", "{", "*", "[", "#", " "]


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=4), max_size=30).map("".join))
def test_any_text_gives_claims_that_stand_in_it(text):
    for claim in ClaimFinder([RIGHT]).claims(text):
        assert claim.text in text
        assert set(compare(claim.image, Image.parse(RIGHT)).parts) <= {"repository", "tag", "digest"}
