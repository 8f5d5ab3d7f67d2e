"""The pages of a check and an audit in a real browser."""

from concurrent.futures import ThreadPoolExecutor

from testkit.chat_server import serving
from testkit.sampling import Writer, write_lines

HOSTILE = "</p><script>alert(1)</script><img src=x>"
QUICK = ("--prompt-count", 4, "--tokens", 8, "--html", "page.html")


def checked(user, server, *options, expect):
    """In a thread, since the browser's event loop runs in this one."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(user.on, server, "check", *options, *QUICK, expect=expect).result()


def opened(browser, user):
    page = browser.new_page()
    page.goto((user.root / "page.html").as_uri())
    return page


def test_a_passing_page_has_nothing_red_and_says_which_server_it_was(browser, chat_user):
    with serving(chat_user.model) as server:
        checked(chat_user, server, "--stages", "model,chat", expect=0)
    page = opened(browser, chat_user)
    assert page.locator(".over, .fail, .failure, .actual").count() == 0
    assert server.url in page.inner_text("#engine") and "1024" in page.inner_text("#engine")
    assert "Would have caught" in page.inner_text("#stage-chat")


def test_a_prompt_that_fails_is_not_said_to_match(browser, chat_user):
    with serving(chat_user.model) as server:
        server.model.model.norm.weight.data *= 1.05  # the tokens stay, and the log-probabilities move
        checked(chat_user, server, expect=1)
    page = opened(browser, chat_user)
    assert "the IDs match" not in page.inner_text("#prompts") and "drift is" in page.inner_text("#prompts")
    assert page.inner_text('a[href="#stage-model"]') == "model fail"


def test_an_audit_shades_each_token_and_draws_the_evidence(browser, chat_user):
    chats = [[{"role": "user", "content": f"{HOSTILE} {number}"}] for number in range(24)]
    records = Writer(chat_user.model).records(chats, {"temperature": 0.8, "top_k": 2}, actual={"top_k": 0}, tokens=24)
    write_lines(chat_user.root / "log.jsonl", records)
    chat_user.parity("audit", "--model", chat_user.model, "log.jsonl", "--html", "page.html", expect=1)
    page = opened(browser, chat_user)
    assert page.locator("script, img").count() == 0 and HOSTILE in page.inner_text(".reply")
    shades = page.locator(".token").evaluate_all("all => all.map(each => getComputedStyle(each).backgroundColor)")
    assert len({*shades}) > 3 and page.locator("mark.actual").count()
    assert page.locator(".growth polyline").bounding_box()["y"] < page.locator(".growth line").bounding_box()["y"]
