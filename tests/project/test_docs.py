"""The docs' links, names and commands. tests/distributed/cases/docs.py runs their Python."""

import inspect
import re
import shutil
import sys
from operator import attrgetter

import pytest
from torchrun import PAGES, ROOT, Process, code_blocks, environment, free_port

import syncnorm

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_names_and_paths_exist(page):
    text = page.read_text()
    for name in {*re.findall(r"(?<![\w/.])syncnorm\.(?!lightning)(\w[\w.]*\w)", text)}:
        assert name in ("check", "build") or attrgetter(name)(syncnorm)
    for path in re.findall(r"(?<![\w/.])((?:\w+/)+\w+\.(?:py|sh|cuh?))\b", text):
        assert (ROOT / path).exists() or (ROOT / "syncnorm" / path).exists(), path


def test_reference_lists_the_variables_that_are_read():
    def variables(*files):
        return {*re.findall(r"SYNCNORM_[A-Z_]+", "".join(file.read_text() for file in files))}

    read = variables(*ROOT.glob("syncnorm/**/*.py"), *ROOT.glob("launch/*"))
    assert variables(ROOT / "docs/reference.md") == read - {"SYNCNORM_LAUNCHED"}


@pytest.mark.slow
def test_commands_run_in_a_fresh_checkout(tmp_path):
    """In an environment that sees this one's packages. The benchmarks need a GPU."""
    checkout, blocks = tmp_path / "checkout", [b for p in MANUAL for b in code_blocks("bash", p)]
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    (checkout / "train.py").write_text(code_blocks("python", ROOT / "README.md")[0])
    lines = dict.fromkeys(line.partition("#")[0].strip() for b in blocks for line in b.splitlines())
    commands = [line for line in lines if "benchmarks/" not in line]
    variables = environment("cpu", PYTHON=sys.executable, SYNCNORM_VENV=str(checkout / ".venv"))
    variables |= {"PIP_NO_DEPS": "1", "PYTHONPATH": "", "PET_MASTER_PORT": str(free_port())}
    variables["PYTEST_ADDOPTS"] = "tests/project/test_settings.py"  # Not this test again.
    variables["PYTEST_XDIST_AUTO_NUM_WORKERS"] = "0"
    script = "\n".join(["source launch/environment.sh examples", *commands])
    with Process(["bash", "-e", "-c", script], variables, checkout) as job:
        output = job.succeed(600)
    for sign in (
        "1 of 1 batch norms are synchronised, and 1",
        "held-out",
        " passed in ",
        "all checks",
    ):
        assert sign in output
