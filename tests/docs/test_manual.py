"""The manual's samples run, and what it names exists. samples.cpp runs the C++ blocks.

Blocks run on two ranks of the host. A new one gets the names that it takes for granted from
run_python.py or samples.cpp. One that cannot run says why, in a comment `not run: REASON` on the
line above it.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from manual import PAGES, ROOT, blocks_of, prose_of, text_of

HERE = Path(__file__).parent
FOLDERS = r"cmake|docs|include|kernels|perf|plugin|scripts|src|tests"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\(([^):]+)\)", prose_of(page)):
        file, _, anchor = target.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def commands_of(page):
    """The lines of shell blocks, and all that is quoted in the text."""
    lines = [line for block in blocks_of(page, "sh") for line in block.code.splitlines()]
    return lines + re.findall(r"`([^`]+)`", prose_of(page))


def test_the_python_blocks_run_on_two_ranks(tmp_path):
    settings = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, HERE / "run_python.py"]
    ranks = [
        subprocess.Popen([*command, str(rank), tmp_path], env=os.environ | settings, cwd=tmp_path)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0], "see the captured stderr"
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


@each_page
def test_no_block_escapes(page):
    assert "```" not in prose_of(page), "a fence is indented, or not closed"
    assert {block.language for block in blocks_of(page)} <= {"python", "cpp", "sh", "cmake", "text"}
    for block in blocks_of(page, "python"):
        block.compiled()
    for number, _ in enumerate(blocks_of(page, "cpp"), 1):
        assert f'#include "{page.stem}-{number}.inc"' in text_of(HERE / "samples.cpp")


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in links_of(page):
        assert file.exists()
        assert not anchor or anchor in anchors_of(file), file.name


def test_every_page_is_linked_from_another():
    linked = {file for page in PAGES for file, _ in links_of(page) if file != page}
    assert set(PAGES[1:]) <= linked


@each_page
def test_make_targets_and_files_exist(page):
    makefile = text_of(ROOT / "Makefile")
    rules = re.findall(r"^([\w -]+):", makefile, re.MULTILINE)
    for command in commands_of(page):
        for target in re.findall(r"^make ([a-z][\w-]*)", command):
            assert target in " ".join(rules).split(), command
        for path in re.findall(rf"(?<![\w/.])(?:{FOLDERS})/[\w./-]*", command):
            # Those that end in .cc are NCCL's.
            assert (ROOT / path).exists() or path.endswith(".cc"), command
        for module in re.findall(r"python -m (?!torch)(\S+)", command):
            main = Path(*module.split("."), "__main__.py")
            assert (ROOT / main).exists() or (ROOT / "plugin" / main).exists(), command
