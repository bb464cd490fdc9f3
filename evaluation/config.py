"""What a run measures, from keywords, flags or a YAML suite."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from kvpress_like.kv.bits import parse_bits
from kvpress_like.support.checks import check_size

from .parsing import parse_yaml

SUITES = Path(__file__).with_name("suites")
LONGEST_CONTEXT = 2**24
SIZES = {"ratios", "budgets", "max_cache_bytes", "memory_shares"}


def _distinct(value: Any) -> list[Any]:
    """One value or several, as a list without repeats."""
    values = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [item for index, item in enumerate(values) if item not in values[:index]]


def _size(value: Any) -> int:
    return check_size("max_cache_bytes", value if isinstance(value, str) else str(value))


def _widths(value: Any) -> list[str]:
    """Each as "8" or "6,4". A list has several, and a tuple is one pair."""
    try:
        pairs = [parse_bits(one) for one in ([value] if isinstance(value, tuple) else _distinct(value))]
    except TypeError as error:
        raise ValueError(str(error)) from None
    return _distinct([",".join(map(str, dict.fromkeys(pair))) for pair in pairs if pair])


_Several = BeforeValidator(_distinct)
Count = Annotated[int, Field(gt=0)]
Ratios = Annotated[list[Annotated[float, Field(ge=0, lt=1)]], _Several]
Counts = Annotated[list[Count], _Several]
Sizes = Annotated[list[Annotated[int, BeforeValidator(_size)]], _Several]
Strings = Annotated[list[Annotated[str, Field(min_length=1)]], _Several]


class PressSpec(BaseModel):
    """A press of the sweep: a registry name or `module:Class`, and its constructor's options.

    `ratios` and `budgets` replace the run's own for this press. As a string: `snapkv(window_size=32)`.
    """

    model_config = ConfigDict(extra="forbid")

    name: str
    options: dict[str, Any] = {}
    label: str = ""
    ratios: Ratios | None = None
    budgets: Counts | None = None

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, value: Any) -> Any:
        return cls.from_text(value) if isinstance(value, str) else value

    @staticmethod
    def from_text(value: str) -> dict[str, Any]:
        call = re.fullmatch(r"\s*([^(]+?)\s*\((.*)\)\s*", value, re.DOTALL)
        if call is None:
            return {"name": value.strip(), "options": {}}
        options = {}
        for option in filter(str.strip, re.split(r",(?=\s*\w+\s*=)", call[2])):
            key, equals, text = option.partition("=")
            if not equals:
                raise ValueError(f"write a press's options as name(key=value, ...), not {value!r}")
            if key.strip() in options:
                raise ValueError(f"{value!r} gives {key.strip()} twice")
            options[key.strip()] = _option_value(text.strip())
        return {"name": call[1], "options": options}

    @model_validator(mode="after")
    def _name_it(self) -> "PressSpec":
        options = ", ".join(f"{key}={value}" for key, value in self.options.items())
        self.label = self.label or (f"{self.name}({options})" if options else self.name)
        return self


def _option_value(text: str) -> Any:
    if re.fullmatch(r"[-+]?[\d.]+e[-+]?\d+", text, re.IGNORECASE):  # YAML 1.1 takes 1e-3 for a string.
        return float(text)
    return None if text == "None" else parse_yaml(text, f"cannot read the option value {text!r:.80}")


class EvalConfig(BaseModel):
    """Every setting of a run. docs/evaluation.md describes them."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, protected_namespaces=())

    model: str | None = None
    revision: str | None = None
    dtype: str | None = None
    trust_remote_code: bool = False
    model_kwargs: dict[str, Any] = {}
    fp8: bool = False

    dataset: str = "ruler-offline"
    data_dir: str | None = None
    data_path: str | None = None
    tasks: Strings = []
    metric: str | None = None
    limit: Count | None = None
    samples_per_task: Count | None = None
    questions_per_context: Count | None = None
    fraction: float = Field(1.0, gt=0, le=1)
    context_lengths: Annotated[list[Annotated[int, Field(gt=0, le=LONGEST_CONTEXT)]], _Several] = []
    continuation_length: Count | None = None
    needle_depths: Annotated[list[Annotated[float, Field(ge=0, le=100)]], _Several] = []
    essay_file: str | None = None
    qa_file: str | None = None

    presses: Annotated[list[PressSpec], _Several] = []
    ratios: Ratios = []
    budgets: Counts = []
    max_cache_bytes: Sizes = []
    memory_shares: Annotated[list[Annotated[float, Field(gt=0, lt=1)]], _Several] = []
    bits: Annotated[list[str], BeforeValidator(_widths)] = []
    eviction_only: bool = False

    max_new_tokens: Count | None = None
    max_context_length: Count | None = None
    truncate: Literal["end", "middle"] = "end"
    prefill_chunk_size: Count | None = None
    query_aware: bool = False
    enable_thinking: bool = False
    stop_strings: Strings = []
    ignore_eos: bool = False
    temperature: float = Field(0.0, ge=0, allow_inf_nan=False)
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Count | None = None
    attempts: Count | None = None
    seed: int = Field(42, ge=0, lt=2**32)

    fidelity: bool = False
    stopping: bool = False
    stop_at: Strings = []
    answered: float = Field(0.0, ge=0, le=1)

    output_dir: str = "results"
    device: str | None = None
    batch_size: Count = 64
    workers: Count | None = None
    ray_address: str | None = None
    retry_failed: bool = False
    kvpress_output: bool = False
    export: bool = False

    @model_validator(mode="before")
    @classmethod
    def _paths_as_text(cls, values: Any) -> Any:
        return {key: str(value) if isinstance(value, Path) else value for key, value in values.items()}

    @model_validator(mode="after")
    def _no_idle_option(self) -> "EvalConfig":
        if self.stop_at and not self.stopping:
            raise ValueError("stop_at belongs to the stopping study: add --stopping, or use --stop to end answers")
        if self.truncate != "end" and self.max_context_length is None:
            raise ValueError("truncate needs max_context_length")
        for name in ("top_p", "top_k", "attempts"):
            if getattr(self, name) not in (None, 1) and not self.temperature:
                raise ValueError(f"{name} has an effect only when answers are sampled: add --temperature")
        if self.stopping and (self.temperature or self.ignore_eos):
            raise ValueError("the stopping study replays greedy answers that end: leave out temperature and ignore_eos")
        if self.eviction_only and (self.bits or not (self.memory_shares or self.max_cache_bytes)):
            raise ValueError("eviction_only belongs to a sweep of --memory-share or --max-cache-bytes, with no --bits")
        return self


# These change where and how fast a run goes, not its records, so a resumed run may set them differently.
PLACEMENT = {"output_dir", "device", "batch_size", "workers", "ray_address", "retry_failed", "kvpress_output", "export"}
# These choose the variants and the samples, to which a later run may add.
SWEEP = {"presses", "bits", "eviction_only", *SIZES}
SELECTION = {
    *("tasks", "limit", "samples_per_task", "questions_per_context", "fraction"),
    *("context_lengths", "needle_depths", "attempts"),
}


def read_yaml(path: Path) -> dict[str, Any]:
    settings = parse_yaml(path.read_bytes(), f"{path} is not valid YAML")
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold `key: value` lines.")
    return {str(key): value for key, value in settings.items()}


def read_suite(suite: str | Path) -> dict[str, Any]:
    """The settings of a shipped suite, by name, or of a YAML file."""
    shipped = {path.stem: path for path in sorted(SUITES.glob("*.yaml"))}
    path = shipped.get(str(suite), Path(suite))
    if not path.is_file():
        raise ValueError(f"No suite {str(suite)!r}. Give a YAML file or one of: {', '.join(shipped)}.")
    return read_yaml(path)


def make_config(suite: str | Path | None = None, **settings: Any) -> EvalConfig:
    """A suite's settings, if any, overridden by the keywords. A mistake is one line that names the setting."""
    base = read_suite(suite) if suite else {}
    if settings.keys() & SIZES:  # They are ways to state one thing, so each overrides all.
        base = {key: value for key, value in base.items() if key not in SIZES}
    try:
        return EvalConfig(**{**base, **settings})
    except ValidationError as error:
        raise ValueError("; ".join(map(_describe, error.errors()))) from None


def _describe(problem: Any) -> str:
    name = ".".join(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] == "extra_forbidden":
        return f"Unknown setting {name!r}"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    return f"{name}: {problem['msg']} (got {problem['input']!r})"
