import json
import re

import pytest

GIB = 1 << 30
HOST = {"name": "host", "layers": 49, "weights": 60 * GIB, "kv": GIB, "compute": GIB}
TOO_LARGE = {
    "model": "big",
    "fits": False,
    "total": 62 * GIB,
    "context_length": 4096,
    "num_parallel": 1,
    "evicts": ["other:latest"],
    "devices": [HOST | {"overhead": 0, "cache": 0, "total": 62 * GIB, "available": 31 * GIB}],
    "suggestions": [{"options": {"placement": "force"}, "total": GIB, "text": "page from disk"}],
    "notes": ["a [note]"],
    "projector": 2 * GIB,
}


def test_a_real_plan_for_imagined_devices(pannier):
    text = pannier("plan", "smol", "--devices", "24GiB,16GiB", "--num-ctx", 1024).stdout
    assert re.search("fits: .* 1,024 tokens", text)
    assert "largest context" in text
    assert re.search(r"^  #[#=+~.]{71}$", text, re.MULTILINE)


def test_the_exit_code_says_that_it_does_not_fit(pannier):
    plan = json.loads(pannier("plan", "smol", "--ram", "20MiB", "--json", code=4).stdout)
    assert not plan["fits"]


def test_the_chart_shows_all_of_a_refusal(scripted, script):
    script.replies["/api/plan"] = TOO_LARGE
    text = scripted("plan", "big", code=4).stdout
    assert f"  {'#' * 36}{'!' * 36}\n" in text
    for words in ("31.00 GiB too much", "evicts other", "image adds 2.00 GiB", "page from disk"):
        assert words in text
    assert "a [note]" in text


@pytest.mark.parametrize(("reply", "code"), [("n", 4), ("y", 0)])
def test_pull_asks_on_a_terminal_before_fetching_what_cannot_run(scripted, script, reply, code):
    script.replies |= {"/api/plan": TOO_LARGE, "/api/pull": [{"status": "success"}]}
    with scripted.on_terminal("pull", "big") as terminal:
        terminal.expect(r"(?s)does not fit.*anyway\?")
        terminal.press(reply + "\r")
        assert terminal.finish() == code
    assert script.bodies("/api/plan")[0]["remote"]
    assert bool(script.bodies("/api/pull")) == (reply == "y")


def test_a_piped_pull_warns_and_prints_each_step_once(scripted, script):
    parts = [{"status": "pulling abc", "total": GIB, "completed": n} for n in (0, 1, GIB)]
    script.replies["/api/pull"] = [{"status": "warning: too big"}, *parts, {"status": "success"}]
    done = scripted("pull", "big")
    assert done.stderr == "Warning: too big\npulling abc (1.00 GiB)\nsuccess\n"
    assert not script.bodies("/api/plan")
