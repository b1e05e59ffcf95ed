"""What to generate. Each field is a flag of `tokend synth`, and errors call it by that name."""

from dataclasses import dataclass

from tokend.errors import StartupError

MAX_TOKENS = 1 << 22


@dataclass(frozen=True, kw_only=True)
class Plan:
    count: int
    tokens: int
    seed: int = 0
    stdev: float = 0
    min_tokens: int | None = None
    max_tokens: int | None = None
    prefixes: int = 0
    prefix_tokens: int = 0
    chat: bool = False
    turns: int = 1
    turn_tokens: int | None = None

    def __post_init__(self) -> None:
        for name in ("count", "tokens", "turns", "min_tokens", "max_tokens", "turn_tokens"):
            value = getattr(self, name)
            _require(value is None or value >= 1, f"--{name.replace('_', '-')} must be at least 1")
        _require(0 <= self.stdev <= MAX_TOKENS, f"--stdev must be between 0 and {MAX_TOKENS}")
        _require(
            self.stdev > 0 or not (self.min_tokens or self.max_tokens),
            "--min-tokens and --max-tokens bound lengths that vary; give --stdev too",
        )
        _require(
            (self.min_tokens or 1) <= self.tokens <= (self.max_tokens or self.tokens),
            "--tokens must lie between --min-tokens and --max-tokens",
        )
        _require(
            self.prefixes == self.prefix_tokens == 0 or min(self.prefixes, self.prefix_tokens) > 0,
            "--prefixes and --prefix-tokens go together; give both, as 1 or more",
        )
        _require(self.turns > 1 or not self.turn_tokens, "--turn-tokens needs --turns of 2 or more")
        _require(
            (self.max_tokens or self.tokens) + (self.turns - 1) * self.growth <= MAX_TOKENS,
            f"a prompt can have at most {MAX_TOKENS} tokens; ask for fewer tokens or turns",
        )

    @property
    def is_chat(self) -> bool:
        return self.chat or self.turns > 1

    @property
    def growth(self) -> int:
        """How many tokens each turn after the first adds."""
        return self.turn_tokens or self.tokens


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise StartupError(message)
