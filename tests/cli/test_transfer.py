import json

import pytest

from tests.support.fake_registry import FakeRegistry


@pytest.mark.slow
def test_a_pushed_model_is_planned_from_afar_and_pulled_by_run(pannier):
    with FakeRegistry() as registry:
        name = f"{registry.address}/us/embedder"
        pannier("cp", "minilm", name)
        assert pannier("push", name, "--insecure").stderr.endswith("success\n")
        pannier("rm", name)

        planned = pannier("plan", name, "--insecure", "--json")
        assert json.loads(planned.stdout)["fits"]
        assert "not stored" in planned.stderr
        assert name not in pannier("list").stdout

        with pannier.on_terminal("run", name, "a cat", "--insecure", "--dimensions", 2) as terminal:
            terminal.expect(r"(?s)pulling \w{12}.*100%.*success")
            terminal.expect(r"\[-?[\d.]+,-?[\d.]+\]")
            assert terminal.finish() == 0
        pannier("rm", name)


def test_a_pull_that_fails_says_why(pannier):
    with FakeRegistry() as registry:
        done = pannier("pull", f"{registry.address}/us/absent", "--insecure", code=1)
    assert done.stderr.splitlines()[-1].startswith("Error: ")
