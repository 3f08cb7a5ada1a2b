"""The docs' links and signatures. tests/distributed/cases/docs.py runs their snippets."""

import inspect
import re
from operator import attrgetter

import pytest
from torchrun import PAGES, ROOT

import syncnorm


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs


def test_reference_has_every_signature():
    text = " ".join((ROOT / "docs/reference.md").read_text().split())
    names = [*syncnorm.__all__, *(f"functional.{name}" for name in syncnorm.functional.__all__)]
    names += ["SyncBatchNorm.forward", "FusedDropoutResidualLayerNorm.forward"]
    for name in set(names) - {"functional", "RankMismatchError"}:
        parameters = inspect.signature(attrgetter(name)(syncnorm)).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        assert f"syncnorm.{name}{bare}" in text
