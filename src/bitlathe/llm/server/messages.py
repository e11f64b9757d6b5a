"""Anthropic's /v1/messages."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Final, Literal, TypeAlias

from pydantic import Field

from bitlathe.llm.chat.template import THINKING_SWITCHES, ChatOptions
from bitlathe.llm.chat.tools import Tools
from bitlathe.llm.constraints import Constraint
from bitlathe.llm.replies import Reply
from bitlathe.llm.server.blocks import Block, BlockWriter
from bitlathe.llm.server.bodies import OR_TEXT_PART, AnyObject, Count, Flag, Json, Object, String, Text
from bitlathe.llm.server.completions import ResponseFormat
from bitlathe.llm.server.errors import ApiError
from bitlathe.llm.server.jobs import Chat, Event, GenerationRequest, Job, Stops, Usage, Writer
from bitlathe.llm.tokenizer import Tokenizer

_STOP_REASONS: Final = {None: None, "stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS: Final = {
    "reasoning": ("thinking", "thinking"),
    "text": ("text", "text"),
    "call": ("input_json", "partial_json"),
}


class _TextBlock(Object):
    ignored = frozenset({"cache_control", "citations", "source", "parsed_output"})

    type: Literal["text"] = Field(description='"text", since the model reads nothing else')
    text: String = ""


_Texts: TypeAlias = Annotated[list[_TextBlock], OR_TEXT_PART, Field(description="a string, or a list of text blocks")]


class _Block(Object):
    ignored = _TextBlock.ignored | {"signature", "data", "caller"}

    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"] = Field(
        description="one of text, thinking, tool_use, tool_result, since the model reads nothing else"
    )
    text: String = ""
    thinking: String = ""
    id: Text = None
    name: Text = None
    input: AnyObject = None
    tool_use_id: Text = None
    content: _Texts = []
    is_error: Flag = False


class _Message(Object):
    role: Literal["user", "assistant", "system"] = Field(description="user or assistant")
    content: Annotated[list[_Block], OR_TEXT_PART] = Field(fail_fast=True, description="a string, or a list of blocks")

    def for_template(self) -> Iterator[Json]:
        """Each result of a tool is a message of its own."""
        results = [block for block in self.content if block.type == "tool_result"]
        for block in results:
            text = "Error: " * block.is_error + _joined(block.content)
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}
        uses = (block for block in self.content if block.type == "tool_use")
        calls = [{"id": block.id, "function": {"name": block.name, "arguments": block.input}} for block in uses]
        if (text := _joined(self.content)) or not results:
            reasoning = "".join(block.thinking for block in self.content)
            yield {"role": self.role, "content": text, "reasoning_content": reasoning, "tool_calls": calls}


class _Tool(Object):
    ignored = frozenset({"cache_control", "eager_input_streaming"})

    type: Literal["custom"] = Field("custom", description='"custom", since the server runs no tools itself')
    name: String
    description: Text = None
    input_schema: AnyObject = None
    strict: Flag = False

    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        return {"type": "function", "function": function | {"strict": self.strict}}


class _ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = Field(description="one of auto, any, tool, none")
    name: Text = None
    disable_parallel_tool_use: Flag = False


class _Thinking(Object):
    ignored = frozenset({"display"})

    type: Literal["enabled", "adaptive", "disabled"] = Field(description="one of enabled, adaptive, disabled")
    budget_tokens: Count = None  # A target and not a limit, which a template may read.


class _OutputConfig(Object):
    format: ResponseFormat = None
    effort: Text = None


class MessagesRequest(GenerationRequest):
    messages: list[_Message] = Field(
        min_length=1, fail_fast=True, description='a list such as [{"role": "user", "content": "Hello"}]'
    )
    system: _Texts = []
    max_tokens: Count = None
    stop_sequences: Stops = []
    tools: list[_Tool] = Field([], fail_fast=True, description="a list of tools")
    tool_choice: _ToolChoice = Field(_ToolChoice(type="auto"), description="an object with a type")
    thinking: _Thinking | None = Field(None, description="an object with a type")
    output_config: _OutputConfig = Field(_OutputConfig(), description="a JSON object")
    chat_template_kwargs: AnyObject = None

    def job(self, defaults: Mapping[str, Any]) -> Job:
        choice, format, variables = self.tool_choice, self.output_config.format, dict[str, Any]()
        chosen = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
        offered = [tool.for_template() for tool in self.tools]
        tools = Tools.of(offered, chosen.get(choice.type, choice.type), not choice.disable_parallel_tool_use)
        if thinking := self.thinking:
            variables = dict.fromkeys(THINKING_SWITCHES, thinking.type != "disabled")
            variables |= {"thinking_budget": thinking.budget_tokens} if thinking.budget_tokens else {}
        options = ChatOptions.of(tools, variables | (self.chat_template_kwargs or {}), self.output_config.effort)
        messages = [{"role": "system", "content": _joined(self.system)}] * bool(self.system)
        chat = Chat([*messages, *(each for message in self.messages for each in message.for_template())], options)
        sampling = self.sampling(defaults, self.max_tokens, self.stop_sequences)
        return Job(chat, sampling, Constraint.of(format.wanted if format else None))

    def writer(self, replies: Sequence[Reply], model: str, tokenizer: Tokenizer) -> Writer:
        return _MessageWriter(replies, model, tokenizer)


def _joined(blocks: Sequence[_TextBlock | _Block]) -> str:
    return "\n".join(block.text for block in blocks if block.type == "text")


class _MessageWriter(BlockWriter):
    def response(self) -> Json:
        content = [self._content(block) for block in self.blocks]
        head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": content, **self._ending(), "usage": self._usage()}

    def opening(self) -> Iterator[Event]:
        yield _event("message_start", message=self.response())

    def opened(self, block: Block) -> Iterator[Event]:
        yield _event("content_block_start", index=block.index, content_block=self._content(block))

    def added(self, block: Block, text: str) -> Event:
        kind, key = _DELTAS[block.kind]
        return _event("content_block_delta", index=block.index, delta={"type": f"{kind}_delta", key: text})

    def closed(self, block: Block) -> Iterator[Event]:
        yield _event("content_block_stop", index=block.index)

    def closing(self) -> Iterator[Event]:
        yield _event("message_delta", delta=self._ending(), usage=self._usage())
        yield _event("message_stop")

    def failing(self, error: ApiError) -> Iterator[Event]:
        yield Event(error.anthropic_body, "error")

    def _content(self, block: Block) -> Json:
        if call := block.call:
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments if block.text else {}}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        return {"type": "text", "text": block.text}

    def _ending(self) -> Json:
        stop = self.replies[0].stops.found if self.finish_reason == "stop" else None
        return {"stop_reason": "stop_sequence" if stop else _STOP_REASONS[self.finish_reason], "stop_sequence": stop}

    def _usage(self) -> Json:
        prompt, cached, generated = Usage.of(self.replies)
        return {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": generated}


def _event(kind: str, **fields: Any) -> Event:
    return Event({"type": kind, **fields}, kind)
