"""The /ui page in Chromium, on a server that wants a key."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from tests.support.processes import wait_until
from tests.support.reference import REFERENCE, copy_store
from tests.support.server import pannier_server

KEY = "open-sesame"
MODEL = "smol135:q8"
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1200,1100",
]


class Page:
    def __init__(self, browser):
        self.browser = browser

    def one(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def wait_for(self, selector, text):
        wait_until(lambda: text in self.one(selector).text, f"{selector} says {text!r}")

    def enter_key(self, key):
        wait_until(self.one("#key").is_displayed, "the page asks for a key")
        self.one("#key").clear()
        self.one("#key").send_keys(key, Keys.ENTER)


def start_browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert chromium, "install Debian's chromium"
    assert driver, "install Debian's chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in FLAGS + (["--no-sandbox"] if os.geteuid() == 0 else []):
        options.add_argument(flag)
    # Given the driver's path, Selenium downloads nothing.
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ui")
    store = copy_store(REFERENCE / "store", folder / "store")
    with pannier_server(store, folder, PANNIER_API_KEYS=KEY, PANNIER_MEMORY_LIMIT="1GiB") as real:
        real.http.headers["x-api-key"] = KEY
        yield real


@pytest.fixture(scope="module")
def browser():
    with start_browser() as running:
        yield running


@pytest.fixture
def locked_page(server, browser):
    browser.get(f"{server.url}/ui")
    yield Page(browser)
    browser.execute_script("sessionStorage.clear(); localStorage.clear()")
    # Refused requests are logged too, and some are meant to be refused.
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


@pytest.fixture
def page(locked_page):
    locked_page.enter_key(KEY)
    locked_page.wait_for("#link", "Live")
    return locked_page


def test_a_wrong_key_shows_nothing(locked_page):
    locked_page.enter_key("guess")
    locked_page.wait_for("#key-error", "refused")
    assert not locked_page.one("#dashboard").is_displayed()


def test_load_a_model_see_its_bar_and_unload_it(server, page):
    bars = f'#devices .bar > [data-model="{MODEL}"]'
    Select(page.one("#plan-model")).select_by_visible_text(MODEL)
    page.wait_for("#plan", "Fits")
    assert not page.all(bars)

    page.one("#load").click()
    wait_until(lambda: page.all(f"{bars}.weights") and page.all(f"{bars}.measured"), "bars appear")
    page.wait_for("#incidents", MODEL)

    page.one("#loaded .unload").click()
    wait_until(lambda: not page.all(bars), "the bars go")
    assert server.loaded() == []


def test_the_slider_replans_up_to_the_trained_length(page):
    Select(page.one("#plan-model")).select_by_visible_text("smol360:q8")
    page.one("#plan-context").send_keys(Keys.HOME)
    page.wait_for("#plan", "for 256 tokens")
    page.one("#plan-context").send_keys(Keys.END)
    page.wait_for("#plan", "for 8,192 tokens")


def test_what_a_model_writes_stays_text(server, locked_page):
    markup = "<b>bold</b> "
    echo = {"temperature": 0, "repeat_penalty": 1, "num_predict": 12}
    body = {"from": MODEL, "template": "{{ .Prompt }}", "parameters": echo, "stream": False}
    server.post("/api/create", model="echo", **body).raise_for_status()
    page = locked_page
    page.enter_key(KEY)
    page.wait_for("#chat-model", "echo:latest")
    Select(page.one("#chat-model")).select_by_visible_text("echo:latest")
    page.one("#prompt").send_keys(markup * 6 + "<b>", Keys.ENTER)
    page.wait_for("#transcript .assistant", "</b>")
    assert not page.all("#transcript b")


def test_light_and_dark(page):
    def background():
        return page.one("body").value_of_css_property("background-color")

    before = background()
    page.one("#theme").click()
    assert background() != before


def test_nothing_is_fetched_from_elsewhere(server, page):
    fetched = page.browser.execute_script("return performance.getEntriesByType('resource')")
    assert fetched
    assert all(entry["name"].startswith(server.url) for entry in fetched)
