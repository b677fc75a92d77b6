"""Execute every notebook, and check what is stored with it: `pytest notebooks`."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

each_notebook = pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("*.ipynb")), ids=lambda path: path.stem
)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def require_weights(notebook):
    """Skip if a pretrained model that the notebook names cannot be fetched. In CI it must be."""
    source = "\n".join(cell.source for cell in code_cells(notebook))
    names = re.findall(r'timm\.create_model\("([^"]+)", pretrained=True', source)
    for name in [f"timm/{n}" for n in names] + re.findall(r'from_pretrained\("([^"]+)"', source):
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(name, "model.safetensors")
        except (OSError, RuntimeError) as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"could not download {name}: {error}")


@each_notebook
def test_runs(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    require_weights(notebook)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()


@each_notebook
def test_is_stored_executed_clean_and_small(path):
    cells = code_cells(nbformat.read(path, as_version=4))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [out for out in outputs if "traceback" in out or out.get("name") == "stderr"]
    assert any(kind.startswith("image/") for out in outputs for kind in out.get("data", ()))
    assert path.stat().st_size < 400_000
