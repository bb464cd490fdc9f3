"""`kvpress-like serve`."""

import json
import signal
import socket
import subprocess
import sys

import httpx
import pytest
from typer.testing import CliRunner

from kvpress_like.cli import app
from kvpress_like.cli import serve as command
from kvpress_like.server.config import Config

from .serving import OLLAMA_CHAT, PATIENCE, body


def test_the_command_serves_on_loopback_and_drains_on_sigterm(model_folder):
    flags = ["--model", model_folder, "--port", "0", "--press", "knorm", "--ratio", "0.75", "--api-key", "sesame"]
    arguments = [sys.executable, "-m", "kvpress_like", "serve", *flags]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            request = body(OLLAMA_CHAT) | {"model": model_folder, "num_predict": 300, "ignore_eos": True}
            settings = {"headers": {"Authorization": "Bearer sesame"}, "timeout": PATIENCE, "trust_env": False}
            with httpx.stream("POST", url + OLLAMA_CHAT, json=request, **settings) as response:
                process.send_signal(signal.SIGTERM)
                last = json.loads(list(response.iter_lines())[-1])
            assert (last["eval_count"], last["done_reason"]) == (300, "length")
            assert last["compression"]["kept_entries"] <= last["compression"]["total_entries"] / 4
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


def test_bad_settings_are_refused_before_the_model_loads(monkeypatch):
    monkeypatch.setattr(command.common, "open_pipeline", lambda *args: pytest.fail("the model was loaded"))
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="cannot listen on 127"):
        command.serve("unused", port=taken.getsockname()[1])
    for settings, words in (
        ({"press": "knrom"}, "knorm"),
        ({"api_key": ["sesame", ""]}, "--api-key"),
        ({"allowed_origins": ["example.com"]}, "--allowed-origins"),
        ({"ratio": 2}, "ratio"),
    ):
        with pytest.raises(ValueError, match=words):
            command.serve("unused", port=0, **settings)


@pytest.mark.parametrize(
    ("flags", "variable", "keys"),
    [
        (["--api-key", "a", "--api-key", "b"], "c", ("a", "b")),
        ([], "open sesame", ("open sesame",)),
        ([], "a\nb\n", ("a", "b")),
        ([], " ", None),
    ],
)
def test_keys_come_from_the_flags_or_from_the_variables_lines(monkeypatch, flags, variable, keys):
    def stop(config):
        found.append(config.api_keys)
        raise ValueError("that is enough")

    found = []
    monkeypatch.setattr(Config, "open_folder", stop)
    CliRunner().invoke(app, ["serve", "--model", "unused", *flags], env={"KVPRESS_LIKE_API_KEY": variable})
    assert found == ([keys] if keys else [])


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(ImportError, match=r"uvicorn: pip install 'kvpress-like\[serve\]'"):
        command.serve("unused")
