import stat

CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"


def test_a_chat_with_a_real_model_is_interrupted_saved_and_loaded(pannier, server):
    with pannier.on_terminal("run", "smol") as chat:
        chat.enter("/set parameter temperature 0")
        chat.enter("Write a very long story that starts with: In the woods")
        chat.expect(r"(?s)In the woods.*\n\w+ \w+ \w+")
        chat.press(CTRL_C)
        chat.enter("/clear")
        chat.enter("/set parameter num_predict 8")
        chat.enter("/set system Be brief.")
        chat.enter("What is the capital of France?")
        chat.expect("Paris")
        chat.enter("/save remembered")
        chat.enter("/load absent")
        chat.expect("Error: model 'absent' not found")
        chat.enter("/load minilm")
        chat.expect("Error: minilm does not support chat")
        chat.enter("/load remembered")
        chat.expect(">>> What is the capital of France")
        chat.enter("/show parameters")
        chat.expect(r"num_predict +8")
        chat.enter("/bye")
        assert chat.finish() == 0
    saved = server.post("/api/show", model="remembered").json()
    assert saved["system"] == "Be brief."
    assert [message["role"] for message in saved["messages"]] == ["user", "assistant"]
    server.http.request("DELETE", "/api/delete", json={"model": "remembered"})


def test_input(scripted, script):
    script.answers({"content": "Noted."})
    with scripted.on_terminal("run", "m") as chat:
        chat.enter('/set system """Two\rlines"""')
        chat.enter('"""/first\r  second\r"""')
        chat.expect("Noted.")
        chat.enter("dropped" + CTRL_C)
        chat.expect("Ctrl-D")
        chat.enter("/set parameter top_k many")
        chat.expect('Error: option "top_k" must be an integer')
        chat.enter("/nonsense")
        chat.expect("Error: /nonsense is not a command")
        chat.enter("/?")
        chat.expect("/bye")
        chat.enter("/usr/bin is what?")
        chat.expect("Noted.")
        chat.enter(CTRL_D)
        assert chat.finish() == 0
    contents = [message["content"] for message in script.bodies("/api/chat")[-1]["messages"]]
    assert contents == ["Two\nlines", "/first\n  second", "Noted.", "/usr/bin is what?"]


def test_history_outlasts_a_chat_and_is_private(scripted, script, tmp_path):
    script.answers({"content": "Noted."})
    with scripted.on_terminal("run", "m") as chat:
        chat.enter("remember me")
        chat.enter("/set nohistory")
        chat.enter("a secret")
        chat.enter("/bye")
        assert chat.finish() == 0
    with scripted.on_terminal("run", "m") as chat:
        chat.expect("Send a message")
        chat.press(UP + UP + "\r")
        chat.expect("Noted.")
    assert script.bodies("/api/chat")[-1]["messages"] == [
        {"role": "user", "content": "remember me"}
    ]
    (history,) = tmp_path.rglob("history")
    assert stat.S_IMODE(history.stat().st_mode) == 0o600
    assert "secret" not in history.read_text()
