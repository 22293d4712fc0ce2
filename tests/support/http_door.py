"""A real frontend's HTTP port, before an executor that writes what a test dictates."""

import contextlib
import json
import shutil
import socket
import uuid

import httpx
import openai
from tokenizers import Tokenizer

from tests.support.processes import free_port
from tests.support.scripted_executor import frontend
from tests.support.tiny_models import EOS_ID

NAME = "team/tiny"
QUESTION = [{"role": "user", "content": "Hi"}]
TEMPLATE = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Call one in <tool_call></tool_call> tags.<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
{% for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
TOWN = {"type": "object", "properties": {"town": {"type": "string"}}, "required": ["town"]}
WEATHER = {"name": "weather", "description": "Today's", "parameters": TOWN}


def call_text(town):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"town": "{town}"}}}}\n</tool_call>'


def copy_with_tools(model, folder):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


class Door:
    """`client` is OpenAI's own, and `http` sends anything."""

    def __init__(self, service, port, model, executor=None):
        self.service, self.port, self.executor = service, port, executor
        self.url = f"http://127.0.0.1:{port}"
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="-", max_retries=0, timeout=60, http_client=direct
        )

    def ids(self, text):
        return self.tokenizer.encode(text).ids

    def script(self, *choices):
        """Headers for a request whose choices say these texts and end, or follow these scripts."""
        request_id = uuid.uuid4().hex
        scripts = [[*self.ids(each), EOS_ID] if isinstance(each, str) else each for each in choices]
        self.executor.scripts[request_id] = scripts
        return {"x-request-id": request_id}

    @property
    def work(self):
        """What the executor was last asked to generate."""
        return self.executor.generations[-1]

    @property
    def prompt(self):
        return self.tokenizer.decode(self.work.prompt, skip_special_tokens=False)

    def send_raw(self, path, body, headers=None):
        """A socket on which the request has been sent, and which buffers little of the answer."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(120)
        connection.connect(("127.0.0.1", self.port))
        data = json.dumps(body).encode()
        fields = {"host": "door", "content-length": len(data), **(headers or {})}
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        connection.sendall(f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode() + data)
        return connection


@contextlib.contextmanager
def open_door(model, executors, *flags, **options):
    """Not yet ready."""
    port = free_port()
    flags = ["--http-port", port, "--served-model-name", NAME, *flags]
    with frontend(model, executors, *flags, **options) as service:
        door = Door(service, port, model, executors[0])
        with door.http, door.client:
            yield door


def data_of(lines):
    """The events among a stream's lines."""
    payloads = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    return [each if each == "[DONE]" else json.loads(each) for each in payloads]
