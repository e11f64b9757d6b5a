"""The manual's examples run, a page at a time and in order, and its links lead somewhere."""

import re
import runpy
from contextlib import ExitStack

import numpy as np
import openai
import pytest
import torch
from torch import nn

import bitlathe as bl
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.llm.server.access import Access
from bitlathe.llm.server.service import Service
from tests.support.models import SMOLLM
from tests.support.paths import ROOT
from tests.support.servers import serving

PAGES = {path.stem: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
# The first shows fragments of the source. The second needs a card, and tests/runtime makes its calls on a stand-in.
NOT_RUN = "architecture", "gpu"


def examples(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.lm_head = nn.Linear(32, 32), nn.Linear(32, 8)

    def forward(self, input_ids, use_cache=False):
        return self.lm_head(self.body(input_ids))


def taken_as_given(page, request, ending):
    """The names that a page leaves to its reader."""
    match page:
        case "torch" | "export":
            x, images, network = torch.randn(2, 32), torch.randn(16, 4, 5, 5), nn.Sequential(nn.Conv2d(4, 8, 3))
            names = {"x": x, "ids": x, "images": images, "network": network}
            return names | {"torch": torch, "bl": bl, "model": Model(), "make_model": Model}
        case "usage":
            return {"model": request.getfixturevalue("tiny")}
        case "language":
            matmul = runpy.run_path(f"{ROOT}/examples/lesson_06_scheduled_matmul.py")["matmul"]
            return {"matmul": matmul, **dict(zip("abc", np.ones((3, 512, 512), np.float32), strict=True))}
        case "targets":
            return {"bl": bl, "x": np.ones((2, 64), np.float32), "w": bl.quantize(np.ones((32, 64)), "int4_g32")}
        case "serving":
            service = Service(Engine(SMOLLM, Precision.parse("int4_g32")), "smol", queue=0)
            port, client = ending.enter_context(serving(service, Access(), 1 << 20)), openai.OpenAI
            request.getfixturevalue("monkeypatch").setattr(
                openai, "OpenAI", lambda base_url, **rest: client(base_url=base_url.replace("8000", str(port)), **rest)
            )
    return {}


@pytest.mark.sweep
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page) and page not in NOT_RUN])
def test_the_examples_run(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "examples.py").write_text("\n".join(examples(page)))  # A kernel needs its source.
    with ExitStack() as ending:
        runpy.run_path(str(script), taken_as_given(page, request, ending))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page].read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"
