"""The stage `images`, and images in audits and prompt files, on tiny vision models behind a stand-in server."""

import base64
import json
import random
import re
import shutil
import subprocess
import sys
from itertools import cycle
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from parity.engines.transcripts import images
from parity.run.stages import entry
from testkit.chat_server import save_tiny_chat, serving
from testkit.project import Project
from testkit.vision import FAMILIES, WRONG, VisionServer, image_part, save_vision_model

TILED, QWEN = FAMILIES


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: save_vision_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture(autouse=True)
def one_seed(monkeypatch):
    monkeypatch.setattr(entry, "random", SimpleNamespace(randrange=random.Random(0).randrange))


@pytest.fixture
def user(tmp_path):
    return Project(tmp_path)


def check(user, model, server, *more, expect, dtype="float32", stages="images"):
    arguments = ("--model", model, "--url", server.url, "--dtype", dtype, "--stages", stages, "--json", *more)
    return user.parity("check", *arguments, expect=expect).result


def cause_of(result):
    [cause] = result["causes"]
    return cause["cause"], cause["summary"]


def noise(seed, size=(150, 43)):
    return Image.fromarray(np.random.default_rng(seed).integers(50, 200, (*size[::-1], 3), np.uint8))


def about(part):
    return [{"role": "user", "content": [{"type": "text", "text": "What is this?"}, part]}]


@pytest.mark.parametrize(
    ("family", "dtype", "ways", "note"),
    [
        (TILED, "float32", ["other-library", "drops-alpha"], "transparency is dropped"),
        (QWEN, "float32", ["rounds-down"], "rounded down"),
        (QWEN, "float32", ["jitters"], ""),
        (QWEN, "bfloat16", ["other-library"], ""),
    ],
)
def test_other_right_ways_to_prepare_an_image_pass(user, models, family, dtype, ways, note):
    with VisionServer(models[family], *ways, dtype=dtype) as server:
        details = check(user, models[family], server, dtype=dtype, expect=0)["stage_details"]["images"]
    assert note in " ".join(details["notes"])
    assert {"a bilinear filter", "a cache that ignores the image"} <= {each["text"] for each in details["would_catch"]}
    assert details["images"] >= 8


@pytest.mark.parametrize(("fault", "family"), list(zip(WRONG, cycle(FAMILIES))))
def test_a_fault_is_named(user, models, fault, family):
    with VisionServer(models[family], fault) as server:
        name, summary = cause_of(check(user, models[family], server, expect=1))
    assert name == "image-input" and WRONG[fault] in summary


def test_several_faults_are_named_together_and_shown_on_the_page(user, models):
    with VisionServer(models[QWEN], "flat-positions", "bgr", "bilinear") as server:
        _, summary = cause_of(check(user, models[QWEN], server, "--html", "page.html", expect=1))
    assert all(words in summary for words in ("positions", "BGR", "bilinear")) and summary.count(";") == 2
    urls = re.findall(r'<img src="(data:[^"]*)"', (user.root / "page.html").read_text())
    right, fitting = (np.asarray(images.read_image(url), int) for url in urls)
    assert np.abs(right[:, :, ::-1] - fitting).mean() < np.abs(right - fitting).mean() / 4


def test_a_filter_that_moves_less_than_bfloat16_does_twice_over_is_caught(user, models):
    with VisionServer(models[TILED], "close-filter", dtype="bfloat16") as server:
        assert "bicubic filter" in cause_of(check(user, models[TILED], server, dtype="bfloat16", expect=1))[1]


def test_a_fault_that_is_on_no_list_is_unknown(user, models):
    with VisionServer(models[TILED], "solarized") as server:
        assert cause_of(check(user, models[TILED], server, expect=1))[0] == "unknown"


def test_text_alone_shows_a_fault(user, models):
    with VisionServer(models[QWEN], "bgr", text_only=True) as server:
        assert "BGR" in cause_of(check(user, models[QWEN], server, expect=1))[1]


def test_a_fault_of_the_text_is_not_blamed_on_the_images(user, models):
    with VisionServer(models[TILED], fault="assistant-turn-not-opened") as server:
        assert cause_of(check(user, models[TILED], server, expect=1))[0] == "chat-template"


def test_a_model_that_cannot_see_gives_no_pass(user, models):
    blind = shutil.copytree(models[TILED], user.root / "blind")
    tensors = load_file(path := blind / "model.safetensors")
    save_file({name: each * ("connector" not in name) for name, each in tensors.items()}, path, {"format": "pt"})
    with VisionServer(blind) as server:
        assert "swapped colour channels" in check(user, blind, server, expect=3)["inconclusive"]


def test_the_script_shows_a_stale_cache_on_a_new_server_and_not_on_a_right_one(user, models):
    with VisionServer(models[QWEN], "stale-cache") as server:
        check(user, models[QWEN], server, "--reproducer", "show.py", expect=1)
        server.images_by_text.clear()
        assert subprocess.run([sys.executable, "-I", "show.py"], cwd=user.root).returncode == 1
        server.faults.clear()
        assert subprocess.run([sys.executable, "-I", "show.py"], cwd=user.root).returncode == 0


def test_the_stage_does_not_apply_to_a_text_model_even_after_a_failure(user):
    with serving(model := save_tiny_chat(user.root / "text"), "system-dropped") as server:
        stages = check(user, model, server, stages="chat,images", expect=1)["stages"]
    assert stages == {"chat": "fail", "images": "not-applicable"}


def test_a_server_that_refuses_images_gives_no_pass(user, models):
    with VisionServer(models[TILED], "refuses") as server:
        assert "the server takes no images" in check(user, models[TILED], server, expect=3)["inconclusive"]


def test_without_pillow_the_stage_says_what_to_install(user, models, monkeypatch):
    monkeypatch.setattr(images, "find_spec", lambda _: None)
    with VisionServer(models[TILED]) as server:
        assert "parity[images]" in check(user, models[TILED], server, expect=3)["inconclusive"]


def test_a_saved_target_judges_the_users_own_images(user, models):
    photo = image_part(noise(0), "JPEG")
    (user.root / "prompts.jsonl").write_text(json.dumps({"messages": about(photo)}))
    with VisionServer(models[TILED]) as server:
        saving = ("--prompts", "prompts.jsonl", "--tokens", 16, "--save", "seeing")
        check(user, models[TILED], server, *saving, stages="model,images", expect=0)
        server.faults.add("jpeg-as-bgr")
        failed = user.parity("run", "seeing", "--target", "openai", "--json", expect=1).result
    assert failed["stages"] == {"model": "pass", "images": "fail"}
    assert "images in the prompts are left out" in user.parity("run", "seeing", "--target", "cpu").out


def audit(user, model, records, expect):
    (user.root / "log.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return user.parity("audit", "--model", model, "--dtype", "float32", "--json", "log.jsonl", expect=expect)


def logged(server, messages):
    request = {"messages": messages, "temperature": 0, "max_tokens": 32, "logprobs": True, "top_logprobs": 5}
    response = httpx.post(f"{server.url}/v1/chat/completions", json=request, trust_env=False)
    return {"request": request, "response": response.json()}


def test_an_audit_judges_embedded_images_and_fetches_none(user, models):
    sideways = Image.Exif()
    sideways[0x112] = 6
    parts = [*(image_part(noise(seed)) for seed in range(4)), image_part(noise(4), "JPEG", exif=sideways)]
    with VisionServer(models[QWEN]) as server:
        records = [logged(server, about(part)) for part in parts]
        records += [logged(server, [{"role": "user", "content": "Again and again. " * 10 + end}]) for end in "ab"]
        linked = about({"type": "image_url", "image_url": {"url": f"{server.url}/cat.png"}})
        records.append(records[0] | {"request": records[0]["request"] | {"messages": linked}})
        fetched, server.finish_request = [], lambda *connection: fetched.append(connection)
        result = audit(user, models[QWEN], records, expect=0).result
        del server.finish_request
        briefed = [logged(server, about(part)) for part in parts[:2]]
        for each in briefed:
            each["request"]["messages"].insert(0, {"role": "system", "content": "Be brief."})
        server.faults.add("bilinear")
        wrong = [logged(server, about(part)) for part in parts[:3]]
    assert (result["replies"], fetched) == (7, [])
    assert result["left_out"] == {"the prompt names an image by its URL, and parity fetches none": 32}
    assert cause_of(audit(user, models[QWEN], briefed, expect=1).result)[0] == "chat-template"
    assert "bilinear filter" in cause_of(audit(user, models[QWEN], wrong, expect=1).result)[1]


def embedded(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: embedded(b"no image"), "damaged"),
        (lambda: embedded(base64.b64decode(image_part(noise(0))["image_url"]["url"][22:])[:999]), "damaged"),
        (lambda: image_part(noise(0), "TIFF"), "is no PNG"),
        (lambda: image_part(Image.new("1", (8000, 6000))), "40 megapixels"),
        (lambda: {"type": "image_url", "image_url": "data:text/plain,cat"}, "base64"),
    ],
)
def test_a_bad_image_is_refused_before_the_model_is_read(user, make, words):
    record = {"messages": [*about(make()), {"role": "assistant", "content": "A cat."}]}
    assert re.search(f"log.jsonl, line 1: .*{words}", audit(user, "missing", [record], expect=2).text)


@pytest.mark.parametrize(
    ("url", "words"),
    [("cat.png", "fetches no image"), (image_part(noise(0, (1, 1)))["image_url"]["url"], "need a server")],
)
def test_prompts_whose_images_would_not_be_judged_are_refused(user, models, url, words):
    (user.root / "prompts.jsonl").write_text(json.dumps({"messages": about({"type": "image_url", "image_url": url})}))
    arguments = ("--model", models[TILED], "--command", "true", "--prompts", "prompts.jsonl")
    assert words in user.parity("check", *arguments, expect=2).text


def test_a_tiny_copy_keeps_its_processor_and_sees(empty, models):
    empty.write("prompts.txt", "Hello\n")
    empty.parity("add", "copy", "--tiny", "--model", models[QWEN], "--prompts", "prompts.txt", expect=0)
    folder = empty.parity("weights", "copy", expect=0).out.strip()
    with VisionServer(folder, "tiles-reversed") as server:
        assert "wrong order" in cause_of(check(empty, folder, server, expect=1))[1]
