"""From a request to plans in token ids. Whatever can be refused is refused here, before the queue."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ...compress.ceiling import Ceiling
from ...compress.compaction import check_compactions
from ...compress.options import PrefillOptions
from ...compress.recall.recalled import allowance
from ...engine.params import SamplingParams
from ...frontend.conversation import Conversation, Turn
from ...inputs.errors import OptionError, TooLongError
from ...inputs.prompts import Messages
from ...kv.config import CompressionConfig
from ...kv.context import CompressedContext
from ...kv.needs import Needs
from ...support.defaults import RECALL_TOKENS
from ...support.pausing import pause
from ..choosing import choose
from ..errors import ApiError, logger, refused, too_long
from ..protocols.fields import Chat, Compression, Generation, NewContext, Prompt
from ..protocols.pieces import ReplyForm
from ..settings import Settings
from ..storage.named import Named, NamedContexts
from ..storage.owners import Owner
from ..storage.records import Records
from ..storage.store import Store, family_of
from .footprint import Footprint
from .forms import form_of
from .inheriting import Inheritance
from .making import Making
from .prompting import chat_turn, completion_turn
from .reuse import Reuse
from .tickets import Demand, Plan, Scored

UNLIMITED = 2**20  # the positions that a model is taken to have if it names no limit


class _Counting(Conversation):
    def check_size(self, text: str | Messages) -> None:
        if self.prompts.excerpt(text, UNLIMITED) is not text:
            raise TooLongError(f"the prompt has more than {UNLIMITED:,} tokens, which is the most that is counted")


class RequestPlanner:
    """For one owner's requests. It never runs the model, so any thread may call it."""

    def __init__(self, store: Store, settings: Settings, owner: Owner) -> None:
        self.engine, self.store, self.settings, self.owner = store.engine, store, settings, owner
        self.named, self.records = NamedContexts(store, owner), Records(store, owner)
        self._inheritance = Inheritance(store, settings) if owner.inherits else None
        # One seed for all, so that a random press's context is the same whichever request it was made for.
        self.reading = PrefillOptions(settings.prefill_chunk_size, seed=0, progress=lambda *progress: pause())
        self.positions = self.engine.runner.position_limit or UNLIMITED
        self._model = self.engine.identity.digest, self.engine.identity.dtype
        self._names = {spelling for name in settings.names for spelling in (_plain(name), _plain(name).split("/")[-1])}
        self._warned = False

    def check_model(self, name: str) -> None:
        if name and _plain(name) not in self._names:
            message = f"model {name!r:.100} not found: this server has {self.settings.names[0]!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def plans(self, request: Generation) -> list[Plan]:
        config, choice = self._config(request)
        with _in_terms_of(request), self.named.opened(request.context) as (named, base):
            return self._plans(request, config, choice, named, base)

    def token_ids(self, request: Generation) -> Sequence[int]:
        """Of its one prompt, even if that is too long for the model."""
        config, _ = self._config(request)
        with _in_terms_of(request), self.named.opened(request.context) as (named, _):
            conversation, _ = self._conversation(_Counting, request, config, named)
            prompts = request.prompts(self.engine.prompts.template.exists)
            turn = self._turn(conversation, request, prompts[0], named) if prompts else None
            return turn.answered if turn else []

    def _conversation(
        self, kind: type[Conversation], request: Generation, config: CompressionConfig, named: Named | None
    ) -> tuple[Conversation, ReplyForm]:
        form, variables = form_of(self.engine, request, named.outline if named else None)
        flags = request.thinking, bool(request.allow_special_tokens)
        return kind(self.engine, config, self.reading, form.tools, *flags, variables), form

    def _turn(self, conversation: Conversation, request: Generation, prompt: Prompt, named: Named | None) -> Turn:
        outline = named.outline if named else None
        if isinstance(prompt, Chat):
            return chat_turn(conversation, self.settings, request, prompt, outline)
        turn = completion_turn(conversation, self.settings, request, prompt, outline)
        self._warn_if_templated(prompt, request)
        return turn

    def _plans(
        self,
        request: Generation,
        config: CompressionConfig,
        choice: str,
        named: Named | None,
        base: CompressedContext | None,
    ) -> list[Plan]:
        """`base` is the named context with its entries, which no plan may hold."""
        recall = self.settings.recall if request.recall is None else request.recall
        if base is not None and not (request.chooses or config.max_cache_bytes):
            config, choice = CompressionConfig(), ""  # it has been compressed already
            recall = allowance(base, recall)  # in later turns too, whose contexts have no press
        elif config.max_cache_bytes and recall is not None:
            choice += f" {recall}"  # the passages take their room from the context
        conversation, form = self._conversation(Conversation, request, config, named)
        grammar = self.engine.grammars.reply(form.tools, request.json_schema(), request.thinking)
        plans = []
        for prompt in request.prompts(self.engine.prompts.template.exists):
            turn = self._turn(conversation, request, prompt, named)
            reuse = self._reuse(request, conversation, turn, choice, recall, named, base)
            params = self._options(request, request.decoding() | {"grammar": grammar, "recall": recall}, reuse, base)
            plan = self._echoing(self._plan(request, reuse, form, params, base), request, prompt, reuse)
            seeds = [None if params.seed is None else params.seed + i for i in range(request.n_answers)]
            plans += [replace(plan, params=replace(params, seed=seed)) for seed in seeds]
        return plans

    def creation(self, request: NewContext) -> Plan:
        config, _ = self._config(request)
        with self.named.opened([request.name] if request.update else ()) as (named, old):
            making = Making(self.engine, request, config, self.reading)
            return making.text() if request.text or request.messages else making.documents(named, old)

    def _config(self, request: Compression) -> tuple[CompressionConfig, str]:
        self.check_model(request.model)
        try:
            config, choice = choose(
                self.settings, request.press, request.ratio, request.budget, request.max_cache_bytes, request.bits
            )
            self.engine.check_config(config, self.reading)
        except ValueError as error:
            raise refused("press", f"is invalid: {error}") from None
        return config, choice

    def _reuse(
        self,
        request: Generation,
        conversation: Conversation,
        turn: Turn,
        choice: str,
        recall: int | None,
        named: Named | None,
        base: CompressedContext | None,
    ) -> Reuse:
        reading, salt = self.reading.for_prompt(self.engine.runner, len(turn.ids)), request.salt
        versions = named.versions if named else ()
        family = family_of(self.owner, salt, versions, self._model, choice, reading.chunk_size, reading.rope_length)
        # A budget that would be cut to the model's positions must not make the press one that outlasts them.
        n_answer = max(0, min(request.max_tokens or 0, self.settings.max_tokens if request.cuts_budget else UNLIMITED))
        start, n_first = self._beginning(conversation, turn, family, base)
        conversation = replace(conversation, reading=reading).settled(turn, start, n_first, n_answer, recall)
        config = conversation.config
        grows = self.engine.can_grow(config, self.reading, base)
        if base is not None and (grows or config != CompressionConfig()):
            self.engine.check_growth(config, base)
        turn = turn if grows or base is None else replace(turn, n_context=base.n_tokens, merged=())
        self.engine.check_images(config, reading, turn.ids[: turn.n_context])
        if self._inheritance is not None and not salt:
            self._inheritance.take(family, request, config, versions, reading)
        footprint = Footprint.of(self.engine, config, reading)
        return Reuse(self.store, family, conversation, turn, grows, footprint, named).into_question()

    def _beginning(
        self, conversation: Conversation, turn: Turn, family: str, base: CompressedContext | None
    ) -> tuple[CompressedContext | None, int | None]:
        """The context that a conversation goes on from, and the length of its first, which chose the press for all."""
        chooses = conversation.config.chosen and base is None
        keys = self.store.prefixes(family, turn.ids[: turn.n_context]) if chooses else []
        if not keys:
            return base, None if base else turn.n_history
        return self.store.peek(keys[0]), min((key.n_tokens for key in keys if key.kind == "document"), default=0)

    def _plan(
        self,
        request: Generation,
        reuse: Reuse,
        form: ReplyForm,
        params: SamplingParams,
        base: CompressedContext | None,
    ) -> Plan:
        turn, config, footprint = reuse.turn, reuse.conversation.config, reuse.footprint
        n_context, question, ceiling = turn.n_kept, turn.question, reuse.conversation.ceiling
        n_more, compacts = len(question) + params.max_new_tokens, bool(config.needs & Needs.STEPS)
        if ceiling is not None:
            ceiling.sizes.check(n_context, answering=True, n_more=n_more)
            if not ceiling.sizes.holds(n_context, n_more):
                check_compactions(ceiling.compressor, n_context + n_more)
                compacts = True
        sequence = partial(footprint.sequence, len(question), 1 + params.prompt_lookup_num_tokens)
        exclusive = not self.engine.can_share(config, self.reading)
        compacting = footprint.compacting(n_context, n_more) if compacts or exclusive else 0
        n_recalled = _most_recalled(reuse.conversation, n_context, params, base)
        demand = Demand(
            reuse.need, sequence, compacting + footprint.recalling(n_context, n_recalled), turn=footprint.turn
        )
        size = len(turn.ids) - reuse.n_stored() + n_recalled
        answer = question, params, form, ceiling
        plan = Plan(reuse.make, demand, (reuse.key, n_context), n_context, size, exclusive, *answer, named=reuse.named)
        goes_on = turn.asked and reuse.grows and request.n_answers == 1
        return replace(plan, keep_turn=reuse.keep_turn) if goes_on else plan

    def _echoing(self, plan: Plan, request: Generation, prompt: Prompt, reuse: Reuse) -> Plan:
        if not request.echoes:
            return plan
        ids, decode = reuse.turn.ids[reuse.named.outline.n_tokens if reuse.named else 0 :], self.engine.prompts.decode
        echo = prompt if isinstance(prompt, str) else decode(ids)
        added = ids[0] == self.engine.tokenizer.bos_token_id and not echo.startswith(decode(ids[:1]))
        plan = replace(plan, form=replace(plan.form, echo=echo))
        if not request.wants_logprobs:
            return plan
        start = reuse.footprint.scoring(len(ids)) + (reuse.named.nbytes if reuse.named else 0)
        return replace(plan, scored=Scored(ids, None, added), size=len(ids), demand=replace(plan.demand, start=start))

    def _warn_if_templated(self, prompt: str | list[int], request: Generation) -> None:
        told = self._warned or self.settings.allow_special_tokens or request.allow_special_tokens is not None
        if not told and isinstance(prompt, str) and (controls := self.engine.prompts.pieces(prompt)[1:2]):
            self._warned = True
            logger.warning(
                f"A completion's prompt holds {controls[0]}, which is read as plain text. If your clients apply the "
                f"chat template themselves, start the server with --allow-special-tokens"
            )

    def _options(
        self, request: Generation, decoding: Mapping[str, Any], reuse: Reuse, base: CompressedContext | None
    ) -> SamplingParams:
        budget = self._budget(request, reuse, base)
        if request.min_tokens > budget:
            limit = f"{request.spelled('max_tokens')} ({budget})"
            raise refused(request.spelled("min_tokens"), f"({request.min_tokens}) is above {limit}")
        params = self.engine.sampling_params({**decoding, "max_new_tokens": budget})
        drafts = self.engine.can_draft(reuse.conversation.config, self.reading, base)
        if (lookup := request.prompt_lookup_num_tokens) is None:
            lookup = self.settings.prompt_lookup_num_tokens if drafts else 0
        elif lookup and not drafts:
            raise refused("prompt_lookup_num_tokens", "cannot be used with this press or model")
        return replace(params, prompt_lookup_num_tokens=lookup)

    def _budget(self, request: Generation, reuse: Reuse, base: CompressedContext | None) -> int:
        config, n_context, n_question = reuse.conversation.config, reuse.turn.n_kept, len(reuse.turn.question)
        n_prompt, given = n_context + n_question, request.max_tokens
        if request.num_ctx is not None and n_prompt > request.num_ctx:
            raise too_long(f"the prompt has {n_prompt} tokens, and {request.spelled('num_ctx')} is {request.num_ctx}")
        if config.max_cache_bytes is not None:
            Ceiling(reuse.footprint.runner, config).check(n_context)
        try:
            end = self.engine.check_length(config, self.reading, n_context, base if reuse.grows else None)
            endless = config.max_cache_bytes and config.needs & Needs.NEW_POSITIONS
            room = UNLIMITED if endless else self.positions - end - n_question
        except ValueError:  # the config, its ceiling and the base have passed, so the length is what fails
            room = 0
        limit = f"the model's maximum context length is {self.positions} tokens, and the prompt has {n_prompt}"
        if room <= 0:
            raise too_long(limit)
        if given is None or given < 0:
            name, budget = (
                "min_tokens",
                max(request.min_tokens, min(room, request.default_budget(self.settings.max_tokens))),
            )
        else:
            name, budget = "max_tokens", min(given, room) if request.cuts_budget else given
        if budget > room:
            raise too_long(f"{limit}: {request.spelled(name)} can be at most {room}", request.spelled(name))
        return budget


def _most_recalled(
    conversation: Conversation, n_context: int, params: SamplingParams, base: CompressedContext | None
) -> int:
    config = conversation.config
    if conversation.keeps_all(n_context) and (base is None or base.kept >= 1):
        return 0
    usual = RECALL_TOKENS * ("press" in config.chosen) if params.recall is None else params.recall
    return min(n_context, config.reserved if config.max_cache_bytes else usual)


@contextmanager
def _in_terms_of(request: Compression) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise refused(request.spelled(error.args[0]), *error.args[1:]) from None
    except TooLongError as error:
        raise too_long(str(error)) from None


def _plain(name: str) -> str:
    return name.lower().removesuffix(":latest").rstrip("/")
