"""`kvpress-like serve`."""

import ipaddress
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from . import common
from .documents import read_text

EXTRA = ("fastapi", "uvicorn", "prometheus_client")
KEY_VARIABLE = "KVPRESS_LIKE_API_KEY"


def _whole_lines(context: typer.Context, keys: list[str] | None) -> list[str] | None:
    """Typer would split the variable at spaces, and so make a key of each word."""
    source = context.get_parameter_source("api_key")
    return os.environ[KEY_VARIABLE].splitlines() if source and source.name == "ENVIRONMENT" else keys


def serve(
    model: common.Model,
    press: common.PressName = None,
    ratio: common.Ratio = None,
    budget: common.Budget = None,
    max_cache_bytes: common.MaxCacheBytes = None,
    bits: common.Bits = None,
    press_option: common.PressOptions = None,
    prefill_chunk_size: common.ChunkSize = None,
    system_only: Annotated[
        bool, typer.Option("--system-only", help="Compress only a chat's system message, and keep its turns whole.")
    ] = False,
    allow_special_tokens: Annotated[
        bool,
        typer.Option(
            "--allow-special-tokens", help="Read control tokens in a completion's prompt: clients write the template."
        ),
    ] = False,
    chat_template: Annotated[
        Path | None, typer.Option(help="A Jinja file to use in place of the model's chat template.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            envvar=KEY_VARIABLE,
            callback=_whole_lines,
            help="A bearer token that requests may send. Repeatable: each key has its own contexts.",
        ),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None,
        typer.Option(help="A site whose pages may use the server, such as https://chat.example.com, or *. Repeatable."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="What requests call the model. Repeatable. Default: --model.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The budget of a request that sets none.")] = 1024,
    prompt_lookup_num_tokens: Annotated[
        int, typer.Option(min=0, max=64, help="Speculate this many tokens, unless a request says otherwise.")
    ] = 0,
    cache_mib: Annotated[
        float, typer.Option(min=0, max=2**30, help="Memory for running requests and for the contexts kept for reuse.")
    ] = 1024,
    context_dir: Annotated[
        Path | None, typer.Option(help="A folder that keeps contexts through restarts. Servers may share it.")
    ] = None,
    context_dir_mib: Annotated[
        float | None, typer.Option(min=0, max=2**30, help="The most that --context-dir may hold. Default: 10240.")
    ] = None,
    max_rows: Annotated[int, typer.Option(min=1, help="How many answers are decoded together.")] = 16,
    max_queue: Annotated[int, typer.Option(min=0, help="How many more requests may wait. Others get 429.")] = 64,
    max_body_mib: Annotated[float, typer.Option(min=0.001, max=2**30, help="A larger body gets 413.")] = 8,
    device: common.Device = None,
    dtype: common.Dtype = None,
    attention: common.Attention = None,
    trust_remote_code: common.TrustRemoteCode = False,
) -> None:
    """Serve a model to OpenAI and Ollama clients, and keep compressed contexts for reuse."""
    if missing := [name for name in EXTRA if find_spec(name) is None]:
        raise ImportError(f"the server needs {' and '.join(missing)}: pip install 'kvpress-like[serve]'")
    if api_key is not None and not (api_key and all(key and key == key.strip() for key in api_key)):
        raise ValueError("--api-key must not be empty, nor start or end with a space")
    if context_dir_mib is not None and context_dir is None:
        raise ValueError("--context-dir-mib needs --context-dir")

    from ..kv.bits import parse_bits
    from ..server.config import MIB, Config
    from ..server.hosting import Server, bind
    from ..server.origins import parse_origins
    from ..support.checks import check_int, check_size

    chosen = common.choose_press(press, ratio, budget, press_option, max_cache_bytes)
    ceiling = None if max_cache_bytes is None else check_size("--max-cache-bytes", max_cache_bytes)
    config = Config(
        names=tuple(served_model_name or [model]),
        press=chosen,
        press_name=_public_name(press) if press else "default" if ratio or budget or ceiling else "no_press",
        ratio=None if press else ratio,
        budget=budget,
        max_cache_bytes=ceiling,
        bits=parse_bits(bits),
        prefill_chunk_size=None
        if prefill_chunk_size is None
        else check_int("--prefill-chunk-size", prefill_chunk_size, 1),
        system_only=system_only,
        allow_special_tokens=allow_special_tokens,
        max_tokens=max_tokens,
        prompt_lookup_num_tokens=prompt_lookup_num_tokens,
        cache_bytes=int(cache_mib * MIB),
        context_dir=context_dir,
        context_dir_bytes=Config.context_dir_bytes if context_dir_mib is None else int(context_dir_mib * MIB),
        max_rows=max_rows,
        max_queue=max_queue,
        max_body_bytes=int(max_body_mib * MIB),
        api_keys=tuple(api_key or ()),
        allowed_origins=parse_origins(allowed_origins or ()),
        host=host,
    )
    config.open_folder()  # refuses a bad one before the model loads
    template = None if chat_template is None else read_text(chat_template)
    with bind(host, port) as listener:
        if api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            common.stderr.print(f"Warning: without --api-key, anyone who can reach {host} can use this server.")
        pipe = common.open_pipeline(model, device, dtype, attention, trust_remote_code)
        if template is not None:
            pipe.tokenizer.chat_template = template
            pipe.engine.refresh()
        server = Server(pipe.engine, config, listener)
        server.handle_signals()
        how = f"with the press {config.press_name}" if ceiling is None else f"under a ceiling of {ceiling} bytes"
        common.stderr.print(f"Serving {config.names[0]} {how} on {server.url}", soft_wrap=True)
        server.run()


def _public_name(press: str) -> str:
    """What requests call the server's press. They never see or give a file's name."""
    from ..presses.own import is_own
    from ..presses.registry import canonical_name

    return press.rpartition(":")[2].strip() if is_own(press) else canonical_name(press)
