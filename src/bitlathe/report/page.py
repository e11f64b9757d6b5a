"""Findings as one self-contained web page."""

from importlib.resources import files

from bitlathe.report import charts, text
from bitlathe.report.findings import Findings
from bitlathe.targets.target import Target


def as_html(findings: Findings, target: Target) -> str:
    import jinja2

    # Everything is escaped, so a name from a model or a target stays text.
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(files("bitlathe.report").joinpath("page.html").read_text(encoding="utf-8"))
    page = template.render(
        findings=findings,
        roofline=charts.roofline(findings),
        curves=charts.traffic_by_capacity(findings, target),
        frame=charts,
        text=text,
    )
    return page.encode(errors="replace").decode()  # A folder's name need not be valid Unicode.
