import signal

import pytest

from tests.support.server import pannier_server


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "cache" / "logs" / "server.log"
    path.parent.mkdir(parents=True)
    return path


def test_logs_reach_back_into_the_rotated_file(alone, log):
    assert "no log" in alone.fails("logs", code=3)
    log.with_suffix(".log.1").write_text("one\ntwo\n")
    log.write_text("three\n")
    assert alone("logs", "-n", 2).stdout == "two\nthree\n"


def test_logs_follow_across_rotation_and_truncation(alone, log):
    log.write_text("before\n")
    with alone.start("logs", "-f") as command:
        assert command.stdout.readline() == b"before\n"
        with log.open("a") as file:
            file.write("last words\n")
        log.rename(log.with_suffix(".log.1"))
        log.write_text("after the rotation\n")
        assert command.stdout.readline() == b"last words\n"
        assert command.stdout.readline() == b"after the rotation\n"
        log.write_text("cut\n")
        assert command.stdout.readline() == b"cut\n"
        command.send_signal(signal.SIGINT)
        assert (command.wait(), command.stderr.read()) == (130, b"")


@pytest.mark.slow
def test_doctor_recalls_a_failure_after_a_restart_without_prompts_or_keys(
    shell, own_store, tmp_path
):
    variables = {"PANNIER_API_KEYS": "sesame", "PANNIER_MEMORY_LIMIT": "150MiB"}
    with pannier_server(own_store, tmp_path, **variables) as server:
        pannier = shell(server.env | {"PANNIER_API_KEY": "sesame"})
        assert "PANNIER_API_KEY" in pannier.fails("list", PANNIER_API_KEY="")
        assert "requires more" in pannier.fails("run", "smol", "my private words", code=4)
    report = pannier("doctor").stdout
    limit = next(line for line in report.splitlines() if "binds" in line)
    assert "PANNIER_MEMORY_LIMIT" in limit
    assert "smol" in report.partition("Recent failures")[2]
    assert "sesame" not in report
    assert "private" not in report


def test_doctor_still_reports_when_ollama_has_the_port(scripted, script):
    script.replies["/api/version"] = {"version": "0.24.0"}
    report = scripted("doctor", code=5).stdout
    assert "llama-cpp-python" in report
    assert "is Ollama 0.24.0" in report
