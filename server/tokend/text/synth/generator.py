"""Makes the prompts of a plan. Each is a shared prefix if asked for, a nonce, and a body that fills it up."""

import random
from collections.abc import Callable, Iterator

from msgspec import Struct

from tokend.errors import StartupError
from tokend.text.model import Model
from tokend.text.synth.corpus import Corpus, read_corpus
from tokend.text.synth.fitting import fit
from tokend.text.synth.formats import BLOCK_SIZE, Messages, PromptFormat, chat_format
from tokend.text.synth.nonces import Nonces, corpus_words, following_digits, opening_digits
from tokend.text.synth.plan import MAX_TOKENS, Plan

# For a corpus none of whose words is a single token after a space.
_LAST_FILLERS = (".", " .", " a", "0")


class Prompt(Struct, omit_defaults=True):
    """A line of output. In a chat, `prompt` is the last user message and `prompt_tokens` counts them all."""

    prompt: str
    prompt_tokens: int
    prefix_index: int | None = None
    conversation_index: int | None = None
    turn_index: int | None = None
    system_prompt: str | None = None
    messages: Messages | None = None


class Generator:
    """Refuses an impossible plan when it is made, and gives the same prompts whenever it is iterated."""

    def __init__(self, model: Model, plan: Plan, corpus: str | None = None) -> None:
        self._plan = plan
        self._corpus = Corpus(model, read_corpus() if corpus is None else corpus)
        words = corpus_words(model, self._corpus, self._rng("words"))
        self._format = prompt_format = (
            chat_format(model, words[0].strip()) if plan.is_chat else PromptFormat(model)
        )
        opening = opening_digits(prompt_format, [word.strip() for word in words] if plan.is_chat else words)
        following = following_digits(model, words)
        self._words = following.texts
        self._prefix_nonces = Nonces(opening, following, plan.prefixes)
        self._nonces = Nonces(following if plan.prefixes else opening, following, plan.count)
        self._shortest = (
            (plan.prefix_tokens or prompt_format.before) + self._nonces.tokens + prompt_format.after
        )
        self._check_lengths()
        self.warnings = list(self._warnings(model))

    def __len__(self) -> int:
        return self._plan.count * self._plan.turns

    def __iter__(self) -> Iterator[Prompt]:
        prefixes: dict[int, str] = {}
        for number in range(self._plan.count):
            group = number % self._plan.prefixes if self._plan.prefixes else None
            if group is not None and group not in prefixes:
                prefixes[group] = self._prefix(group)
            yield from self._conversation(number, group, "" if group is None else prefixes[group])

    def _conversation(self, number: int, group: int | None, prefix: str) -> Iterator[Prompt]:
        plan, rng = self._plan, self._rng(f"prompt {number}")
        start, length = prefix + self._nonces[number], self._length(rng)
        messages = self._fit(lambda body: self._format.messages(start, body), length, rng)
        for turn in range(plan.turns):
            if turn:
                messages = self._next_turn(messages, length, rng)
                length += plan.growth
            prompt = Prompt(messages[-1]["content"], length, group)
            if plan.is_chat:
                prompt.messages = messages
                prompt.system_prompt = messages[0]["content"] if messages[0]["role"] == "system" else None
            if plan.turns > 1:
                prompt.conversation_index, prompt.turn_index = number, turn
            yield prompt

    def _prefix(self, group: int) -> str:
        nonce, length = self._prefix_nonces[group], self._plan.prefix_tokens + self._format.after
        rng = self._rng(f"prefix {group}")
        return self._fit(lambda body: self._format.messages(nonce + body), length, rng)[0]["content"]

    def _next_turn(self, history: Messages, length: int, rng: random.Random) -> Messages:
        """Adds a reply and a question, which share the turn's tokens equally."""
        reply, question = (rng.choice(self._words).strip() for _ in range(2))
        target = length + self._plan.growth
        least = len(self._format.encode(_with_turn(history, reply, question)))
        halfway = self._fit(
            lambda body: _with_turn(history, reply + body, question), (least + target) // 2, rng
        )
        return self._fit(
            lambda body: _with_turn(history, halfway[-2]["content"], question + body), target, rng
        )

    def _fit(self, build: Callable[[str], Messages], length: int, rng: random.Random) -> Messages:
        body = fit(
            lambda body: len(self._format.encode(build(body))),
            length,
            self._corpus.passages(rng),
            self._corpus.characters_per_token,
            [*rng.choices(self._words, k=4), *_LAST_FILLERS],
        )
        return build(body)

    def _length(self, rng: random.Random) -> int:
        plan = self._plan
        length = round(rng.gauss(plan.tokens, plan.stdev))
        return min(max(length, plan.min_tokens or self._shortest), plan.max_tokens or MAX_TOKENS)

    def _rng(self, purpose: str) -> random.Random:
        return random.Random(f"{self._plan.seed} {purpose}")

    def _check_lengths(self) -> None:
        plan, prompt_format = self._plan, self._format
        fixed = "the chat template" if plan.is_chat else "the special tokens"
        if plan.prefixes:
            least = prompt_format.before + self._prefix_nonces.tokens
            _need("--prefix-tokens", plan.prefix_tokens, least, f"{fixed} and a start of its own")
            fixed = f"the shared prefix, {fixed}"
        flag = "--min-tokens" if plan.min_tokens else "--tokens"
        _need(flag, plan.min_tokens or plan.tokens, self._shortest, f"{fixed} and a start of its own")
        if plan.turns > 1:
            history = prompt_format.messages(self._nonces[0].strip())
            empty = (
                len(prompt_format.encode(_with_turn(history, "a", "a")))
                - len(prompt_format.encode(history))
                - 2
            )
            word = max(len(prompt_format.start_ids(word.strip())) for word in self._words)
            _need("--turn-tokens", plan.growth, empty + 2 * word, "the chat template and two messages")

    def _warnings(self, model: Model) -> Iterator[str]:
        plan = self._plan
        if self._format.before + (self._prefix_nonces if plan.prefixes else self._nonces).tokens > BLOCK_SIZE:
            yield (
                f"every prompt opens with the same {self._format.before} tokens of the model's own, "
                f"so their first {BLOCK_SIZE}-token blocks cannot all differ"
            )
        longest = (plan.max_tokens or plan.tokens) + (plan.turns - 1) * plan.growth
        if model.max_length and longest > model.max_length:
            yield f"prompts of {longest} tokens are longer than the model's context of {model.max_length}"


def _with_turn(history: Messages, reply: str, question: str) -> Messages:
    return [*history, {"role": "assistant", "content": reply}, {"role": "user", "content": question}]


def _need(flag: str, given: int, least: int, contents: str) -> None:
    if given < least:
        raise StartupError(f"{flag} is {given}, which leaves no room for {contents}; make it {least} or more")
