"""The examples in the README and the manual run, top to bottom on each page."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist
from huggingface_hub import hf_hub_download

ROOT = Path(__file__).parents[1]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, pretrained):
    for name in re.findall(r'^checkpoint = "(.+)"', "".join(examples(page)), re.M):
        pretrained(partial(hf_hub_download, name, "model.safetensors"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    scope = {"__name__": page.stem}
    for code in examples(page):
        exec(compile(code, str(page), "exec"), scope)
    if "main" in scope:  # a program for torchrun, run here as a group of one
        start = dist.init_process_group
        alone = {"store": dist.FileStore(str(tmp_path / "store"), 1), "rank": 0, "world_size": 1}
        monkeypatch.setattr(dist, "init_process_group", lambda backend: start(backend, **alone))
        scope["main"]()
