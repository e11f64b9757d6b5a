"""The requests of /v1/completions and /v1/chat/completions."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Final, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from bitlathe.llm.chat.template import ChatOptions
from bitlathe.llm.chat.tools import Tools
from bitlathe.llm.constraints import Constraint
from bitlathe.llm.replies import Reply
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.server.bodies import (
    OR_TEXT_PART,
    AnyObject,
    Flag,
    Json,
    Object,
    Objects,
    String,
    Text,
    TokenIds,
    invalid,
)
from bitlathe.llm.server.choices import ChatWriter, CompletionWriter
from bitlathe.llm.server.jobs import Chat, GenerationRequest, Job, Limit, Stops, Writer
from bitlathe.llm.tokenizer import Tokenizer

ANY_OBJECT: Final = {"type": "object"}

_Logprobs: TypeAlias = Annotated[int | None, Field(ge=0, le=20, description="a whole number from 0 to 20")]
_Choices: TypeAlias = Annotated[list[str] | None, Field(description="a list of strings")]
_TokenKey: TypeAlias = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
_OR_PROMPT: Final = BeforeValidator(lambda x: x if isinstance(x, list) and x and isinstance(x[0], str | list) else [x])


class _Part(Object):
    ignored = frozenset({"cache_control", "image_url", "input_audio", "file"})  # So the error names the type.

    type: Literal["text"] = Field(description='"text", since the model reads nothing else')
    text: Text = None


class ChatMessage(Object):
    ignored = frozenset({"parsed", "cache_control"})
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {"annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"] = Field(
        description="one of system, developer, user, assistant, tool"
    )
    content: Annotated[list[_Part] | None, OR_TEXT_PART] = Field(None, description="a string, or a list of text parts")
    name: Text = None
    reasoning_content: Text = None
    reasoning: Text = None
    tool_calls: Objects = []
    tool_call_id: Text = None

    def for_template(self, place: str) -> Json:
        if self.content is None and self.role != "assistant":
            raise invalid(f"{place}.content", "is missing. Use a string, or a list of text parts")
        texts = [part.text for part in self.content or ()]
        if None in texts:
            raise invalid(f"{place}.content[{texts.index(None)}].text", "is missing. Use a string")
        own = {"role": self.role.replace("developer", "system"), "content": "\n".join(text or "" for text in texts)}
        return {name: value for name, value in self if value} | own


class JsonSchema(Object):
    ignored = frozenset({"name", "description", "strict", "schema"})

    given: AnyObject = Field(None, validation_alias="schema")


class _ResponseFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = Field(description="text, json_object or json_schema")
    json_schema: JsonSchema | None = Field(None, description="an object with a schema")

    @property
    def wanted(self) -> Json | None:
        """The schema. llama.cpp and the Responses interface give it beside the type."""
        given = self.json_schema.given if self.json_schema else self.given
        return None if self.type == "text" else ANY_OBJECT if given is None else given


ResponseFormat: TypeAlias = Annotated[_ResponseFormat | None, Field(description="an object with a type")]


class _StreamOptions(Object):
    ignored = frozenset({"include_obfuscation"})
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {"continuous_usage_stats": (False,)}

    include_usage: Flag = False


class _Request(GenerationRequest):
    max_completion_tokens: Limit = None
    max_tokens: Limit = None
    n_predict: Limit = None
    stop: Stops = []
    n: int = Field(1, ge=1, description="a whole number from 1")
    logit_bias: dict[_TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, description="an object from token ids to numbers from -100 to 100"
    )
    response_format: ResponseFormat = None
    guided_json: AnyObject = None
    guided_regex: Text = None
    guided_choice: _Choices = None
    stream_options: _StreamOptions = Field(_StreamOptions(), description="a JSON object")

    def _constraint(self) -> Constraint | None:
        schema = self.response_format.wanted if self.response_format else None
        if schema is not None and self.guided_json is not None:
            raise invalid("guided_json", "and response_format both give a schema. Leave one out")
        return Constraint.of(self.guided_json if schema is None else schema, self.guided_regex, self.guided_choice)

    def _sampling(self, defaults: Mapping[str, Any], usual_tokens: int, **more: Any) -> Sampling:
        limits = self.max_completion_tokens, self.max_tokens, self.n_predict, usual_tokens
        biases = {int(token): bias for token, bias in self.logit_bias.items()}
        most = next(limit for limit in limits if limit is not None)
        return self.sampling(defaults, most, self.stop, logit_bias=biases, n=self.n, **more)


class CompletionRequest(_Request):
    prompt: Annotated[list[str | TokenIds], _OR_PROMPT] = Field(
        fail_fast=True, description="a string or a list of token ids, or a list of those"
    )
    suffix: Text = None
    echo: Flag = False
    logprobs: _Logprobs = None

    @property
    def count(self) -> int:
        return len(self.prompt) * self.n

    def job(self, defaults: Mapping[str, Any]) -> Job:
        sampling = self._sampling(defaults, 16, logprobs=self.logprobs, echo=self.echo)
        return Job(self.prompt, sampling, self._constraint(), self.suffix or None)

    def writer(self, replies: Sequence[Reply], model: str, tokenizer: Tokenizer) -> Writer:
        return CompletionWriter(replies, model, tokenizer, self.stream, self.stream_options.include_usage)


class ChatRequest(_Request):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {**_Request.neutral, "echo": (False,), "suffix": ("",)}

    messages: list[ChatMessage] = Field(
        min_length=1, fail_fast=True, description='a list such as [{"role": "user", "content": "Hello"}]'
    )
    logprobs: Flag = False
    top_logprobs: _Logprobs = None
    tools: Objects = []
    tool_choice: String | Json = Field("auto", description="auto, required, none, or an object that names a tool")
    parallel_tool_calls: Flag = True
    reasoning_effort: Text = None
    chat_template_kwargs: AnyObject = None
    continue_final_message: bool | None = Field(None, description="true or false")
    add_generation_prompt: Flag = False

    @property
    def count(self) -> int:
        return self.n

    def job(self, defaults: Mapping[str, Any]) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", f"is {self.top_logprobs}. Use it only with logprobs set to true")
        tools = Tools.of(self.tools, self.tool_choice, self.parallel_tool_calls)
        continues = (
            not self.add_generation_prompt if self.continue_final_message is None else self.continue_final_message
        )
        options = ChatOptions.of(tools, self.chat_template_kwargs, self.reasoning_effort, continues)
        sampling = self._sampling(defaults, -1, logprobs=(self.top_logprobs or 0) if self.logprobs else None)
        return Job(Chat(for_template(self.messages), options), sampling, self._constraint())

    def writer(self, replies: Sequence[Reply], model: str, tokenizer: Tokenizer) -> Writer:
        return ChatWriter(replies, model, tokenizer, self.stream, self.stream_options.include_usage)


def for_template(messages: Sequence[ChatMessage]) -> list[Json]:
    return [message.for_template(f"messages[{index}]") for index, message in enumerate(messages)]
