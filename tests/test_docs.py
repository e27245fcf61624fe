"""The examples in the README and the docs run, and their links lead somewhere."""

import ast
import re
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch

import mxarray as mx
from tests.saving.models import publish, tiny

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
INDEX = ROOT / "docs/README.md"
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *DOCS]
STAND_IN = "HuggingFaceTB/SmolLM2-135M"  # a folder of this name keeps the examples off the network
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


def run_examples(page):
    """Run a page's examples in order, in one namespace, with the page's line numbers in tracebacks."""
    name = f"examples_{page.stem}"  # torch.compile finds a function's globals by importing its module
    sys.modules[name] = types.ModuleType(name)
    text, namespace = page.read_text("utf-8"), vars(sys.modules[name])
    torch.manual_seed(0)
    for match in EXAMPLE.finditer(text):
        source = "\n" * text.count("\n", 0, match.start(1)) + match[1]
        exec(compile(source, page, "exec"), namespace)
    return namespace


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def links(page):
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in target]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [page for page in DOCS if EXAMPLE.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if STAND_IN in page.read_text("utf-8"):
        publish(tmp_path / STAND_IN, tiny())
    assert "mx" in run_examples(page)


def test_readme_examples_run_and_the_custom_gradient_is_a_quantized_one():
    linear = run_examples(README)["linear"]
    x, w = torch.randn(96, 128, requires_grad=True), torch.randn(128, 64, requires_grad=True)
    dy = torch.randn(96, 64)
    found, exact = (torch.autograd.grad(y, (x, w), dy) for y in (linear(x, w), x @ w))
    for a, b in zip(found, exact, strict=True):
        assert 0.05 < (a - b).norm() / b.norm() < 0.2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_resolve(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_generated_pages_are_current():
    for name, page in runpy.run_path(ROOT / "docs/generate.py")["PAGES"].items():
        assert (ROOT / "docs" / name).read_text("utf-8") == page(), "run python docs/generate.py"


def test_the_index_lists_every_page_and_notebook():
    pages = {page.name for page in DOCS if page != INDEX}
    notebooks = {f"../notebooks/{path.name}" for path in (ROOT / "notebooks").glob("*.ipynb")}
    assert pages | notebooks <= set(links(INDEX))
    assert "docs/README.md" in links(README)


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert set(mx.__all__) <= set(re.findall(r"(?:^#+ |^- .*?|, )`?mx\.(\w+)", text, re.MULTILINE))
    for cls in (mx.Element, mx.Scaling, mx.Plan):
        entry = text.split(f"### mx.{cls.__name__}\n")[1].split("\n### ")[0]
        members = {name for name in vars(cls) if name[0] != "_"}
        assert members <= set(re.findall(r"^- `\.(\w+)", entry, re.MULTILINE))


def test_the_copied_rule_is_the_built_in_one_with_one_new_line():
    def bodies(source):
        functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
        return [ast.unparse(line) for function in functions for line in function.body]

    examples = EXAMPLE.findall((ROOT / "docs/change-the-gradient-rule.md").read_text("utf-8"))
    (copy,) = [example for example in examples if "# the new line" in example]
    original = (ROOT / "mxarray/training/rule.py").read_text("utf-8")
    assert bodies(re.sub(r".*# the new line\n", "", copy)) == bodies(original)
