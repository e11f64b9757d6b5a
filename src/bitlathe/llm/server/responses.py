"""OpenAI's /v1/responses. Nothing is stored, so a request brings its whole conversation."""

import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Annotated, Any, ClassVar, Final, Literal

from pydantic import BeforeValidator, Field

from bitlathe.llm.chat.template import ChatOptions
from bitlathe.llm.chat.tools import Tools
from bitlathe.llm.constraints import Constraint
from bitlathe.llm.replies import Reply
from bitlathe.llm.server.blocks import Block, BlockWriter
from bitlathe.llm.server.bodies import (
    OR_TEXT_PART,
    AnyObject,
    Count,
    Flag,
    Json,
    Object,
    Objects,
    String,
    Text,
    invalid,
)
from bitlathe.llm.server.completions import ResponseFormat
from bitlathe.llm.server.errors import ApiError
from bitlathe.llm.server.jobs import Chat, Event, GenerationRequest, Job, Usage, Writer
from bitlathe.llm.tokenizer import Tokenizer

_OR_MESSAGE: Final = BeforeValidator(lambda x: [{"role": "user", "content": x}] if isinstance(x, str) else x)
_STREAMS: Final = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _Part(Object):
    ignored = frozenset(
        {"annotations", "logprobs", "parsed", "image_url", "detail", "file_id", "file_data", "filename"}
    )

    type: Literal["text", "input_text", "output_text", "reasoning_text"] = Field(
        description='"input_text" or "output_text", since the model reads nothing else'
    )
    text: String = ""


class _Item(Object):
    ignored = frozenset({"id", "status", "phase", "summary", "encrypted_content", "parsed_arguments"})

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = Field(
        "message", description="one of message, reasoning, function_call, function_call_output"
    )
    role: Literal["system", "developer", "user", "assistant"] = Field(
        "user", description="one of system, developer, user, assistant"
    )
    content: Annotated[list[_Part], OR_TEXT_PART] = Field([], description="a string, or a list of text parts")
    output: Annotated[list[_Part], OR_TEXT_PART] = Field([], description="a string, or a list of text parts")
    call_id: Text = None
    name: Text = None
    arguments: Text = None


class _TextOptions(Object):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {"verbosity": ("medium",)}

    format: ResponseFormat = None


class _Reasoning(Object):
    ignored = frozenset({"summary", "generate_summary"})  # The reasoning is given whole.

    effort: Text = None


class ResponsesRequest(GenerationRequest):
    ignored = GenerationRequest.ignored | {"stream_options"}
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **GenerationRequest.neutral,
        "include": ([], ["reasoning.encrypted_content"]),
        "top_logprobs": (0,),
    }

    input: Annotated[list[_Item], _OR_MESSAGE] = Field(
        min_length=1, fail_fast=True, description="a string, or a list of items"
    )
    instructions: Text = None
    max_output_tokens: Count = None
    text: _TextOptions = Field(_TextOptions(), description="a JSON object")
    reasoning: _Reasoning = Field(_Reasoning(), description="a JSON object")
    tools: Objects = []
    tool_choice: String | Json = Field("auto", description="auto, required, none, or an object that names a tool")
    parallel_tool_calls: Flag = True
    chat_template_kwargs: AnyObject = None

    def job(self, defaults: Mapping[str, Any]) -> Job:
        if odd := [index for index, tool in enumerate(self.tools) if tool.get("type") != "function"]:
            raise invalid(f"tools[{odd[0]}].type", 'is not "function". Only those are implemented, so leave it out')
        tools = Tools.of([*map(_nested, self.tools)], _nested(self.tool_choice), self.parallel_tool_calls)
        options = ChatOptions.of(tools, self.chat_template_kwargs, self.reasoning.effort)
        constraint = Constraint.of(self.text.format.wanted if self.text.format else None)
        return Job(Chat(self._messages(), options), self.sampling(defaults, self.max_output_tokens), constraint)

    def writer(self, replies: Sequence[Reply], model: str, tokenizer: Tokenizer) -> Writer:
        return _ResponseWriter(replies, model, tokenizer, self)

    def _messages(self) -> list[Json]:
        """The assistant's reasoning, text and calls of one turn are several items, and one message."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            text = "\n".join(part.text for part in item.content + item.output)
            if item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
            elif item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role.replace("developer", "system"), "content": text})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                key = {"message": "content", "reasoning": "reasoning_content"}.get(item.type, "tool_calls")
                messages[-1][key] += [call] if item.type == "function_call" else text
        return messages


def _nested(value: Any) -> Any:
    """A tool or a choice of tools, as a chat completion has it."""
    match value:
        case {"type": "allowed_tools", "tools": [*tools]}:
            return {"type": "allowed_tools", "allowed_tools": {**value, "tools": [*map(_nested, tools)]}}
        case {"type": "function"}:
            return {"type": "function", "function": value}
    return value


class _ResponseWriter(BlockWriter):
    def __init__(self, replies: Sequence[Reply], model: str, tokenizer: Tokenizer, request: ResponsesRequest) -> None:
        super().__init__(replies, model, tokenizer)
        self._id, self._numbers, sampling = uuid.uuid4().hex, count(), replies[0].sequence.sampling
        repeated = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"}
        self._head: Json = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **{name: getattr(request, name) for name in repeated},
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "store": False,
            "error": None,
        }

    def response(self) -> Json:
        prompt, cached, generated = Usage.of(self.replies)
        usage = {
            "input_tokens": prompt,
            "output_tokens": generated,
            "total_tokens": prompt + generated,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": self.replies[0].reasoned},
        }
        status = {None: "in_progress", "length": "incomplete"}.get(self.finish_reason, "completed")
        return self._head | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(block, is_done=True) for block in self.blocks],
            "usage": usage if self.finish_reason else None,
        }

    def opening(self) -> Iterator[Event]:
        return (self._event(f"response.{state}", response=self.response()) for state in ("created", "in_progress"))

    def opened(self, block: Block) -> Iterator[Event]:
        yield self._event("response.output_item.added", output_index=block.index, item=self._item(block, is_done=False))
        if not block.call:
            yield self._event("response.content_part.added", **self._place(block), part=self._part(block))

    def added(self, block: Block, text: str) -> Event:
        return self._event(f"response.{_STREAMS[block.kind]}.delta", **self._place(block), delta=text, logprobs=[])

    def closed(self, block: Block) -> Iterator[Event]:
        whole = {"name": block.call.name, "arguments": block.text} if block.call else {"text": block.text}
        yield self._event(f"response.{_STREAMS[block.kind]}.done", **self._place(block), **whole, logprobs=[])
        if not block.call:
            yield self._event("response.content_part.done", **self._place(block), part=self._part(block))
        yield self._event("response.output_item.done", output_index=block.index, item=self._item(block, is_done=True))

    def closing(self) -> Iterator[Event]:
        response = self.response()
        yield self._event(f"response.{response['status']}", response=response)

    def failing(self, error: ApiError) -> Iterator[Event]:
        yield self._event("error", code=error.code, message=str(error), param=error.parameter, **error.body)

    def _event(self, kind: str, **fields: Any) -> Event:
        return Event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)

    def _place(self, block: Block) -> Json:
        place = {"item_id": f"item_{self._id}_{block.index}", "output_index": block.index}
        return place if block.call else place | {"content_index": 0}

    def _part(self, block: Block) -> Json:
        return {"type": _STREAMS[block.kind], "text": block.text} | (
            {"annotations": []} if block.kind == "text" else {}
        )

    def _item(self, block: Block, is_done: bool) -> Json:
        is_cut = self.finish_reason == "length" and block is self.blocks[-1]
        status = "in_progress" if not is_done else "incomplete" if is_cut else "completed"
        item, content = {"id": self._place(block)["item_id"], "status": status}, [self._part(block)] * is_done
        if block.call:
            return item | {
                "type": "function_call",
                "call_id": block.call.id,
                "name": block.call.name,
                "arguments": block.text,
            }
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}
