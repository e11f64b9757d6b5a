"""What the routes that generate have in common: a request becomes a job, and a writer words the job's replies."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, TypeAlias

from pydantic import BeforeValidator, Field

from bitlathe.llm.chat.template import ChatOptions
from bitlathe.llm.constraints import Constraint
from bitlathe.llm.replies import Generation, Reply
from bitlathe.llm.sampling import SUGGESTED, Sampling
from bitlathe.llm.server.bodies import Flag, Json, Object, Text
from bitlathe.llm.server.errors import ApiError
from bitlathe.llm.tokenizer import Tokenizer

Stops: TypeAlias = Annotated[
    list[str],
    BeforeValidator(lambda x: [x] if isinstance(x, str) else x),
    Field(max_length=32, description="a string, or a list of at most 32"),
]
_Penalty: TypeAlias = Annotated[float | None, Field(ge=-2, le=2, description="a number from -2 to 2")]
_Factor: TypeAlias = Annotated[float | None, Field(ge=0.01, le=100, description="a number from 0.01 to 100")]
_Share: TypeAlias = Annotated[float | None, Field(ge=0, le=1, description="a number from 0 to 1")]
Limit: TypeAlias = Annotated[int | None, Field(ge=-1, description="a whole number, or -1 for no limit")]


class Chat(NamedTuple):
    messages: list[Json]
    options: ChatOptions


@dataclass(frozen=True, slots=True)
class Job:
    prompts: Sequence[str | list[int]] | Chat
    sampling: Sampling
    constraint: Constraint | None = None
    suffix: str | None = None


class Event(NamedTuple):
    """A server-sent event."""

    data: Json | str
    name: str | None = None


class Writer(ABC):
    """The JSON for one request: either `whole`, or a stream of `opening`, each piece's `events`, and `closing`."""

    def __init__(self, replies: Sequence[Reply], model: str, tokenizer: Tokenizer) -> None:
        self.replies, self.model, self.tokenizer = replies, model, tokenizer

    @abstractmethod
    def whole(self, pieces: Sequence[Generation]) -> Json: ...

    @abstractmethod
    def opening(self) -> Iterator[Event]: ...

    @abstractmethod
    def events(self, piece: Generation) -> Iterator[Event]: ...

    @abstractmethod
    def closing(self) -> Iterator[Event]: ...

    @abstractmethod
    def failing(self, error: ApiError) -> Iterator[Event]:
        """What ends a stream in the place of `closing`."""


class Usage(NamedTuple):
    """In tokens. A prompt counts once, however many replies it has."""

    prompt: int
    cached: int
    generated: int

    @staticmethod
    def of(replies: Sequence[Reply]) -> "Usage":
        firsts = [reply.sequence for reply in replies[:: replies[0].sequence.sampling.n]]
        prompt, cached = sum(each.prompt_length for each in firsts), sum(each.reused or 0 for each in firsts)
        return Usage(prompt, cached, sum(reply.generated for reply in replies))


class GenerationRequest(Object, ABC):
    """What every route takes, with the names that llama.cpp and vLLM use for more ways of sampling."""

    ignored = frozenset(
        {"user", "metadata", "safety_identifier", "service_tier", "store", "prediction", "keep_alive"}
        | {
            "prompt_cache_key",
            "prompt_cache_retention",
            "cache_prompt",
            "cache_control",
            "id_slot",
            "timings_per_token",
        }
        | {"mirostat_tau", "mirostat_eta", "xtc_threshold", "dry_base", "dry_allowed_length", "dry_penalty_last_n"}
    )
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("best_of", "typical_p", "tfs_z", "length_penalty"), (1,)),
        **dict.fromkeys(("mirostat", "xtc_probability", "dry_multiplier", "dynatemp_range", "min_tokens"), (0,)),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "background"), (False,)),
        **dict.fromkeys(("stop_token_ids", "functions"), ([],)),
        "skip_special_tokens": (True,),
        "top_n_sigma": (-1, 0),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "reasoning_format": ("auto", "deepseek"),
        "truncation": ("disabled",),
        "grammar": ("",),
    }

    model: Text = None
    stream: Flag = False
    seed: int | None = Field(None, ge=-(1 << 63), description=f"a whole number from {-(1 << 63)}")
    temperature: float | None = Field(None, ge=0, le=2, description="a number from 0 to 2")
    top_k: int | None = Field(None, ge=-1, description="a whole number from -1")
    top_p: _Share = None
    min_p: _Share = None
    frequency_penalty: _Penalty = None
    presence_penalty: _Penalty = None
    repetition_penalty: _Factor = None
    repeat_penalty: _Factor = None
    repetition_window: Limit = None
    repeat_last_n: Limit = None
    ignore_eos: Flag = False

    @property
    def count(self) -> int:
        """The sequences that it takes."""
        return 1

    @abstractmethod
    def job(self, defaults: Mapping[str, Any]) -> Job:
        """`defaults` are the model's own sampling parameters."""

    @abstractmethod
    def writer(self, replies: Sequence[Reply], model: str, tokenizer: Tokenizer) -> Writer: ...

    def sampling(
        self, defaults: Mapping[str, Any], limit: int | None, stop: Sequence[str] = (), **more: Any
    ) -> Sampling:
        aliases = {"repetition_penalty": self.repeat_penalty, "repetition_window": self.repeat_last_n}
        given = [*aliases.items(), *((name, getattr(self, name)) for name in SUGGESTED)]
        settings: dict[str, Any] = {"temperature": 1, **defaults}
        settings |= {name: value for name, value in given if value is not None}
        settings |= {name: None for name in ("top_k", "repetition_window") if settings.get(name) == -1}
        settings["top_p"] = settings.get("top_p", 1) or sys.float_info.min  # Zero keeps the likeliest token.
        most = sys.maxsize if limit is None or limit == -1 else limit
        seed, stop = self.seed and self.seed % (1 << 64), tuple(filter(None, stop))
        return Sampling(most, seed=seed, ignore_eos=self.ignore_eos, stop=stop, **settings, **more)
