"""A decode call on CUDA: the kernel, inside compiled layers, inside a graph."""

import math
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton import TritonError

from ...kv.bits import Bits
from ...model.layers.probe import MODEL_ERRORS
from ...model.parity import relative_errors
from ...model.runner import Runner
from ...model.shadow import foreign_code
from ...support.errors import attempt
from ..base import Backend, through_modules
from ..reference.step import ReferenceAttention
from ..tails import Span
from . import BUILD_ERRORS, launch
from .experts import batch_experts, most_batched_tokens
from .graphs import HostWatch, Recorder
from .launch import KernelAttention
from .layers import CompiledModel, planned_logits
from .plan import CallShape, Planner

COMPILED, GRAPHS = "compiled layers", "CUDA graphs"
GRAPH_TOKENS = 512  # a longer call keeps the device busy without a graph
GRAPH_LOGITS = 256  # a graph keeps its logits allocated
FREE_LOGITS = 64  # up to here, the output layer costs what reading its weights does
LARGEST_STEP = 128
# Relative to the plain layers' logits. Fused layers round less often, and a wrong result is off by about 1.
TOLERANCE = {4: 0.02, 2: 0.3}
CAPTURE_ERRORS = (RuntimeError, ArithmeticError)  # CUDA's, and a replay that gives other logits


@dataclass(frozen=True)
class _Graph:
    plan: Tensor
    replay: Callable[[], None]
    logits: Tensor


def bucket(count: int) -> int:
    """Powers of two, and then steps of `LARGEST_STEP`, since from there on padding costs time."""
    return 1 << (count - 1).bit_length() if count <= LARGEST_STEP else -(-count // LARGEST_STEP) * LARGEST_STEP


class CudaBackend(Backend):
    """Compiling and capturing are each checked on first use, and given up with a warning."""

    name, stages = "cuda", ("the Triton kernel", COMPILED, GRAPHS)

    def __init__(
        self,
        runner: Runner,
        programs: Mapping[torch.device, int],
        recorder: Callable[[torch.device], Recorder],
        compiler: str | Callable[..., Any] | None,
    ) -> None:
        """`programs` has, for each card, how many of the kernel's programs it runs at once."""
        super().__init__(runner)
        self.planners = {card: Planner(runner.specs, count, card) for card, count in programs.items()}
        self.planner = self.planners[runner.specs[0].device]
        self.lock = threading.Lock()
        self.graphs: dict[CallShape, _Graph] = {}
        self.checked: set[bool] = set()  # compiled layers, by whether they ran one token
        self.tried: set[Bits] = set()
        self.watched = False
        self.spread = len({weight.device for weight in runner.model.parameters()} | {*programs}) > 1
        if why := "the model is spread over several devices" if self.spread else foreign_code(runner.model):
            self._give_up(why, COMPILED, GRAPHS)
        elif runner.mixers:
            self._give_up("its recurrent layers gather the sequences' states in each call", COMPILED, GRAPHS)
        elif runner.rope_lengths:
            self._give_up("its RoPE frequencies follow the length of the sequence", GRAPHS)
        self.graphed = runner
        """Runs the plans of calls with up to `most_planned` tokens. Longer ones go through the modules."""
        self.most_planned = 0 if self.spread or runner.mixers else math.inf
        if COMPILED not in self.fallbacks and (most := most_batched_tokens(runner.model)):
            self.graphed, self.most_planned = runner.private(), most
            batch_experts(self.graphed.shadow)
        if compiler is None:
            self.fallbacks.setdefault(COMPILED, "the model is too small to gain from them")
        elif COMPILED not in self.fallbacks:
            self.compiled = CompiledModel(runner, compiler)
        self.recorder = recorder(self.planner.device)

    def step(self, spans: Sequence[Span]) -> Tensor:
        tokens, wanted = sum(len(span.tokens) for span in spans), sum(span.n_logits for span in spans)
        with self.lock, self.recorder.turn(), torch.inference_mode():
            if not all(map(self._reads, self.planner.shape(tokens, wanted, spans).widths)):
                return through_modules(self.runner, spans, ReferenceAttention(spans))
            if bucket(tokens) > self.most_planned:
                return self._through_modules(spans, tokens, wanted)
            if GRAPHS not in self.fallbacks and not self.watched:
                self._watch(self._planned(self.planner, spans, self.planner.shape(tokens, wanted, spans)))
            if GRAPHS not in self.fallbacks and tokens <= GRAPH_TOKENS and wanted <= GRAPH_LOGITS:
                size = bucket(tokens)
                shape = self.planner.shape(size, min(size, bucket(max(wanted, FREE_LOGITS))), spans)
                if (graph := self.graphs.get(shape) or self._capture(spans, shape)) is not None:
                    return self._replay(graph, spans, shape)[:wanted].clone()
            return self._run(spans, self.planner.shape(tokens, wanted, spans))[:wanted]

    def _through_modules(self, spans: Sequence[Span], tokens: int, wanted: int) -> Tensor:
        """Each card gets its own plan, and each layer runs the kernel on its own card."""
        cards = {
            card: self._planned(one, spans, one.shape(tokens, wanted, spans)) for card, one in self.planners.items()
        }
        specs = self.runner.specs
        return through_modules(self.runner, spans, lambda layer, *rest: cards[specs[layer].device](layer, *rest))

    def _reads(self, bits: Bits) -> bool:
        """Whether the kernel reads entries of these widths. It is compiled and checked for them on first use."""
        stage = f"the kernel for {bits[0]}-bit keys and {bits[1]}-bit values"
        if bits not in self.tried:
            with attempt(TritonError, *BUILD_ERRORS) as outcome:
                for card in self.planners:
                    launch.check([spec for spec in self.runner.specs if spec.device == card], bits)
            self.tried.add(bits)
            if outcome.failure:
                self._give_up(outcome.failure, stage)
        return stage not in self.fallbacks

    @staticmethod
    def _planned(planner: Planner, spans: Sequence[Span], shape: CallShape) -> KernelAttention:
        return KernelAttention(planner, shape, planner.plan(spans, shape).to(planner.device, non_blocking=True))

    def _replay(self, graph: _Graph, spans: Sequence[Span], shape: CallShape) -> Tensor:
        graph.plan.copy_(self.planner.plan(spans, shape), non_blocking=True)
        graph.replay()
        return graph.logits

    def _forward(self, attention: KernelAttention, rope_lengths: Sequence[tuple[int, int]] = ()) -> Tensor:
        if COMPILED in self.fallbacks:
            return planned_logits(self.graphed, attention, rope_lengths)
        return self.compiled(attention, rope_lengths)

    def _run(self, spans: Sequence[Span], shape: CallShape) -> Tensor:
        """Without a graph. Running a call again is harmless: it stores the same entries in the same places."""
        call = self._planned(self.planner, spans, shape), [(len(span.tokens), span.rope_length) for span in spans]
        if COMPILED in self.fallbacks:
            return self._forward(*call)
        single = shape.tokens == 1
        expected = None if single in self.checked else planned_logits(self.graphed, *call)
        with attempt(Exception) as outcome:  # Dynamo's errors, such as its limit of compilations, share no other base
            logits = self._forward(*call)
            if expected is not None and len(expected):
                self._compare(logits, expected)
                self.checked.add(single)
        if outcome.failure:
            logits = planned_logits(self.graphed, *call)  # raises if the fault is not the compiler's
            self._give_up(outcome.failure, COMPILED)
        return logits

    def _watch(self, attention: KernelAttention) -> None:
        with attempt(*MODEL_ERRORS) as outcome, HostWatch(self.planner.device) as watch:
            planned_logits(self.graphed, attention)
        if outcome.failure:
            planned_logits(self.graphed, attention)  # raises if the fault is not the watch's
        if why := outcome.failure or (watch.found and f"its forward goes through the host, in {watch.found}"):
            self._give_up(why, COMPILED, GRAPHS)  # such layers do not compile whole either
        self.watched = True

    def _capture(self, spans: Sequence[Span], shape: CallShape) -> _Graph | None:
        expected = self._run(spans, shape)
        # Recorded on an empty plan and checked on the real one, which shows that nothing of a call is baked in.
        plan = self.planner.plan([], shape).to(self.planner.device)
        attention = KernelAttention(self.planner, shape, plan)
        with attempt(*CAPTURE_ERRORS) as outcome:
            graph = _Graph(plan, *self.recorder.capture(lambda: self._forward(attention)))
            self._compare(self._replay(graph, spans, shape), expected)
            self.graphs[shape] = graph
        if outcome.failure:
            self._give_up(outcome.failure, GRAPHS)
        return self.graphs.get(shape)

    def _compare(self, found: Tensor, expected: Tensor) -> None:
        # In half precision a router's near tie can move single tokens a long way.
        error = float(relative_errors(found[:FREE_LOGITS], expected[:FREE_LOGITS]).median())
        if error > TOLERANCE[self.runner.specs[0].dtype.itemsize]:
            raise ArithmeticError(f"the logits were off by {error:.2g}")

    def _give_up(self, why: str, *stages: str) -> None:
        self.fallbacks |= dict.fromkeys(stages, why)
        warnings.warn(
            f"{type(self.runner.model).__name__} decodes more slowly, without {stages[-1]}: {why}", stacklevel=2
        )
