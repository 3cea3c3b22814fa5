import anthropic
import openai
import pytest

from tests.api.scripted import scripted_server

# ChatML, with the markers that give a model the tools capability.
TOOL_TEMPLATE = (
    "{{ if .Tools }}<|im_start|>system\nTools: {{ .Tools }}<|im_end|>\n{{ end }}"
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}"
    "{{ if .ToolCalls }}<tool>{{ range .ToolCalls }}"
    '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}'
    "{{ end }}</tool>{{ end }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)


@pytest.fixture(scope="package")
def scripted():
    with scripted_server() as running:
        yield running


@pytest.fixture(scope="package")
def tool_model(server):
    name = "api-tools"
    body = {"model": name, "from": "smol", "template": TOOL_TEMPLATE, "stream": False}
    server.post("/api/create", **body).raise_for_status()
    yield name
    server.http.request("DELETE", "/api/delete", json={"model": name})


@pytest.fixture(scope="package")
def openai_for():
    return lambda at: openai.OpenAI(base_url=f"{at.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="package")
def anthropic_for():
    return lambda at: anthropic.Anthropic(base_url=at.url, api_key="none", max_retries=0)
