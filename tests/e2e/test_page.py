"""The page at /, in Firefox."""

import os
import subprocess
from pathlib import Path

import pytest
import tiny
from launcher import wait_until
from scripted import THOUGHT
from selenium import webdriver
from selenium.webdriver.common.keys import Keys

PREFIX_SCRIPT = Path(__file__).resolve().parents[2] / "scripts/prefix.sh"
MARKUP = ["<img src=x onerror=", '"document.title=1">', "<b>Noon</b>"]


@pytest.fixture(scope="module")
def browser():
    prefix = Path(subprocess.check_output([PREFIX_SCRIPT, "browser"], text=True).strip())
    options = webdriver.FirefoxOptions()
    options.binary_location = str(prefix / "bin/FirefoxApp/firefox")
    options.add_argument("--headless")
    service = webdriver.FirefoxService(
        str(prefix / "bin/geckodriver"), env=os.environ | {"LD_LIBRARY_PATH": str(prefix / "lib")}
    )
    with webdriver.Firefox(options, service) as driver:
        yield driver


def texts(browser, selector):
    return [element.text for element in browser.find_elements("css selector", selector)]


def ask(browser, question):
    asked = len(texts(browser, ".answer"))
    browser.find_element("id", "input").send_keys(question, Keys.ENTER)
    wait_until(
        lambda: len(texts(browser, ".answer")) > asked and texts(browser, "#send") == ["Send"],
        "an answer",
        60,
    )


def test_a_chat_with_reasoning_whose_markup_stays_text(browser, says):
    server = says([*THOUGHT, *MARKUP], "--served-model-name", "scripted")
    browser.get(server.url)
    ask(browser, "<i>Tides?</i>")
    first = server.metric("vllm:prompt_tokens_total")
    ask(browser, "<i>Tides?</i>")
    assert server.metric("vllm:prompt_tokens_total") > 2 * first  # It sent its history.
    assert texts(browser, ".reasoning") == ["Look it up."] * 2
    assert texts(browser, ".answer") == ["".join(MARKUP)] * 2
    assert not texts(browser, "main img, main b, main i") and browser.title == "Plait"
    wait_until(
        lambda: texts(browser, "#model, #cache") == ["scripted", "cache 0.0%"], "the header", 60
    )
    fetched = browser.execute_script(
        "return performance.getEntriesByType('resource').map(r => r.name)"
    )
    assert fetched and all(url.startswith(server.url) for url in fetched)


def test_a_live_rate_and_stopping(browser, plait, tiny_model):
    """Greedy, this model goes round in a circle and never ends."""
    flags = (
        "--hf-overrides.max_position_embeddings",
        "256K",
        "--override-generation-config.top_k",
        1,
    )
    with plait.serve(tiny_model, *tiny.FLAGS, *flags) as server:
        browser.get(server.url)
        browser.find_element("id", "input").send_keys("Go", Keys.ENTER)
        wait_until(lambda: texts(browser, "#rate")[0].endswith("tokens/s"), "a rate", 60)
        # The page has to stay usable under a long, fast answer.
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > 8000, "a flood", 60)
        browser.find_element("id", "send").click()
        wait_until(
            lambda: server.metric("vllm:request_success_total", "abort") == 1, "it to stop", 60
        )


def test_a_refusal_is_shown_and_loses_no_text(browser, says):
    browser.get(says(["Noon."], "--max-model-len", 8).url)
    ask(browser, "Too long")
    assert "maximum context length" in texts(browser, ".error")[0]
    assert browser.find_element("id", "input").get_property("value") == "Too long"
