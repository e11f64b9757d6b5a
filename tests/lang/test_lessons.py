import runpy

import pytest

from tests.support.gpus import GPU_TARGETS
from tests.support.paths import ROOT
from tests.support.sampling import sweep_over

LESSONS = sorted(ROOT.glob("examples/lesson_*.py"))


@pytest.mark.parametrize("target", [None, GPU_TARGETS[0]])
@sweep_over("lesson", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_passes_its_own_checks(lesson, target):
    assert "np.testing.assert" in lesson.read_text()
    runpy.run_path(str(lesson))["main"](target)


def test_the_manual_walks_through_every_lesson():
    manual = (ROOT / "docs/language.md").read_text()
    assert len(LESSONS) >= 10
    assert [lesson.name for lesson in LESSONS if lesson.name not in manual] == []
