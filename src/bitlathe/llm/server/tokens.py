"""/tokenize and /detokenize. They take the fields of both llama.cpp and vLLM, and answer with those of both."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from bitlathe.llm.chat.template import ChatOptions
from bitlathe.llm.chat.tools import Tools
from bitlathe.llm.engine import Engine
from bitlathe.llm.server.bodies import AnyObject, Flag, Json, Object, Objects, Text, TokenIds, invalid
from bitlathe.llm.server.completions import ChatMessage, for_template


class TokenizeRequest(Object):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {"parse_special": (True,), "add_generation_prompt": (True,)}

    model: Text = None
    content: Text = None
    add_special: Flag = False
    with_pieces: Flag = False
    prompt: Text = None
    add_special_tokens: Flag = True
    messages: list[ChatMessage] = Field([], fail_fast=True, description="a list of messages")
    tools: Objects = []
    chat_template_kwargs: AnyObject = None

    def answer(self, engine: Engine) -> Json:
        tokenizer = engine.tokenizer
        if (self.content is not None) + (self.prompt is not None) + bool(self.messages) != 1:
            raise invalid("content", "or prompt or messages is needed. Give exactly one of them")
        if self.messages:
            options = ChatOptions.of(Tools.of(self.tools), self.chat_template_kwargs)
            tokens: list[int] = tokenizer.encode_chat(for_template(self.messages), options)
        else:
            adds_special = self.add_special if self.prompt is None else self.add_special_tokens
            tokens = tokenizer.encode(self.content or self.prompt or "", adds_special)
        pieces = ({"id": token, "piece": tokenizer.token_bytes(token).decode(errors="replace")} for token in tokens)
        listed = [*pieces] if self.with_pieces else tokens
        return {"tokens": listed, "count": len(tokens), "max_model_len": engine.load().context}


class DetokenizeRequest(Object):
    model: Text = None
    tokens: TokenIds = Field(description="a list of token ids")

    def answer(self, engine: Engine) -> Json:
        text = engine.tokenizer.decode(engine.known_tokens(self.tokens), spells_special=True)
        return dict.fromkeys(("content", "prompt"), text)
