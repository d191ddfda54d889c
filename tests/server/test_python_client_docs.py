"""The examples of the Python client, in its manual and its README."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import spacelet
from harness import CHECKOUT, output_of
from python_client import client_environment

MANUAL, FRAMEWORKS = (CHECKOUT / "docs/python.md").read_text().split("## Agent frameworks")
README = (CHECKOUT / "api/clients/python/README.md").read_text()

# Each model calls the tool, and then answers with what the tool returned.
MODELS = {
    "OpenAI Agents SDK": """
from agents import set_tracing_disabled
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

set_tracing_disabled(True)
model = ScriptedModel([
    [function_call("run_python", arguments, call_id="1")],
    ModelStep.respond(lambda call: [assistant_message(call.input[-1]["output"])]),
])
""",
    "LangChain": """
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

class Scripted(BaseChatModel):
    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, **options):
        reply = AIMessage("", tool_calls=[{"name": "run_python", "args": arguments, "id": "1"}])
        if messages[-1].type == "tool":
            reply = AIMessage(messages[-1].content)
        return ChatResult(generations=[ChatGeneration(message=reply)])

model = Scripted()
""",
    "smolagents": """
import json
from smolagents import ChatMessage, Model

class Scripted(Model):
    def generate(self, messages, **options):
        call = {"name": "run_python", "arguments": arguments}
        if messages[-1].role == "tool-response":
            answer = messages[-1].content[0]["text"].split()[-1]
            call = {"name": "final_answer", "arguments": {"answer": answer}}
        return ChatMessage(role="assistant", content=json.dumps(call))

model = Scripted()
""",
}


def code_in(text: str) -> str:
    return "".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))


# The first use of the data template may have to build it.
@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_the_examples_print_what_they_say(tmp_path: Path) -> None:
    code = code_in(MANUAL) + code_in(README)
    env = client_environment(SPACELET_URL="", XDG_DATA_HOME=str(tmp_path))
    command = [sys.executable, "-c", code]
    output = subprocess.check_output(command, env=env, cwd=tmp_path, text=True, timeout=2300)
    promised = [f"^{re.escape(line)}$" for line in re.findall(r"# prints: (.*)", code)]
    assert promised and re.search(".*".join(promised), output, re.MULTILINE | re.DOTALL), output


@pytest.mark.slow
@pytest.mark.parametrize(
    "section", FRAMEWORKS.split("\n### ")[1:], ids=lambda text: text.split()[0]
)
def test_an_agent_uses_the_tool(client: spacelet.Client, tmp_path: Path, section: str) -> None:
    model = MODELS[section.splitlines()[0]]
    script = tmp_path / "example.py"
    script.write_text(f"arguments = {{'code': 'print(6 * 7)'}}\n{model}\n{code_in(section)}")
    python = Path(os.environ["FRAMEWORKS_ENVIRONMENT"], "bin/python")
    offline = {"HF_HUB_OFFLINE": "1", "LANGSMITH_TRACING": "false", "HOME": str(tmp_path)}
    output = output_of([python, script], env=client_environment(**offline), cwd=tmp_path)
    assert output.splitlines()[-1] == "42"
